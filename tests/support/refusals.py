"""Fail if the tests never reached one of the core's refusals. Run after `coverage combine`.

A refusal is a `raise`, or the making of an error that is returned or raised elsewhere.
"""

import ast
import sys
from pathlib import Path

from coverage import Coverage

import gateway.core
from gateway.core import errors

ERRORS = {
    name
    for name, value in vars(errors).items()
    if isinstance(value, type) and issubclass(value, Exception)
}


def is_refusal(statement):
    if isinstance(statement, ast.Raise):
        return True
    return isinstance(statement, ast.Return | ast.Assign | ast.Expr) and any(
        isinstance(node, ast.Call) and getattr(node.func, "id", None) in ERRORS
        for node in ast.walk(statement)
    )


def main():
    measured = Coverage()
    measured.load()
    total, unreached = 0, []
    for path in sorted(Path(gateway.core.__file__).parent.glob("*.py")):
        missed = set(measured.analysis2(str(path))[3])
        lines = [node.lineno for node in ast.walk(ast.parse(path.read_text())) if is_refusal(node)]
        total += len(lines)
        unreached += [f"{path}:{line}" for line in sorted(missed.intersection(lines))]
    for place in unreached:
        print(f"{place}: no test reaches this refusal")
    print(f"The tests reach {total - len(unreached)} of the core's {total} refusals.")
    return 1 if unreached else 0


if __name__ == "__main__":
    sys.exit(main())
