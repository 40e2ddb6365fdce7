"""Run suites, and print a Markdown table for each. Exits with 1 if a target is missed."""

import argparse
import importlib
import pkgutil
import sys
from pathlib import Path

from benchmarks import suites
from benchmarks.report import table


def main():
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(known)}; or all")
    parser.add_argument("--rounds", type=int, default=15, help="turns that each side gets")
    parser.add_argument("--data", type=Path, metavar="FILE", help="for suites that read a data set")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.suites if name not in known]:
        parser.error(f"no suite {unknown[0]!r}; choose from {', '.join(known)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.data and not options.data.is_file():
        parser.error(f"--data: no file {options.data}")

    missed = False
    for name in options.suites or known:
        print(f"## {name}\n", flush=True)
        rows = list(importlib.import_module(f"{suites.__name__}.{name}").run(options))
        print(table(rows), end="\n\n", flush=True)
        missed |= any(row.missed for row in rows)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
