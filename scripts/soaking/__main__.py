"""Put a real daemon through load and faults. Exits with 1 if a check fails."""

import argparse
import importlib
import sys
import traceback

from soaking import RUNS


def main():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"{', '.join(RUNS)}; by default all")
    parser.add_argument("--short", action="store_true", help="seconds instead of minutes")
    parser.add_argument("--seed", type=int, default=1, help="of the clients' choices and the kills")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.runs if name not in RUNS]:
        parser.error(f"no run {unknown[0]!r}; choose from {', '.join(RUNS)}")

    failed = False
    for name in options.runs or RUNS:
        try:
            for line in importlib.import_module(f"soaking.{name}").run(options):
                print(f"{name}: {line}", flush=True)
        except Exception:
            print(f"{name}: FAILED with seed {options.seed}\n{traceback.format_exc()}", flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
