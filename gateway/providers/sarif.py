"""Any linter that prints SARIF, as a check. Usage: `… sarif NAME SETTINGS_AS_JSON`."""

import json
import os
import sys

from gateway.providers.linting import Linted
from gateway.providers.sarif_log import read_log
from gateway.providers.workbench import Files, as_arguments, failure
from gateway.providers.wrapped import WrappedLinter, reading_output, serve_linter


class Sarif(WrappedLinter):
    """The provider for any linter that prints SARIF.

    SARIF does not say what a linter has ignored, so all that it is given counts as checked.
    """

    def run(self, paths: list[str], settings: Files) -> Linted:
        env = dict(
            os.environ,
            PATH=f"{self.bench.root}/node_modules/.bin:{os.environ.get('PATH', os.defpath)}",
        )
        done = self.bench.run([*self.command, *as_arguments(paths)], env=env)
        with reading_output(done):
            findings, results = read_log(json.loads(done.stdout), str(self.bench.root), set(paths))
        if done.returncode and not (findings or results):  # Findings would explain it.
            raise failure(done, f"it exited with status {done.returncode}, and found nothing")
        return Linted(findings, paths)


if __name__ == "__main__":
    serve_linter(Sarif(json.loads(sys.argv[2])))
