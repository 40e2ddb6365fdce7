"""Usage: measured.py ARGUMENT..., as `gatewayd ARGUMENT...` under coverage.

Measuring begins once the modules are loaded. That halves the time of a start, and the lines that
run at import are still seen, by the tests' own process and by each command that another starts.
"""

import gc
import os
import sys

gc.disable()
import coverage  # noqa: E402

from gateway import cli  # noqa: E402
from gateway.cli import command_line, serve  # noqa: E402, F401

if not sys.argv[1:] or sys.argv[1].startswith("--"):
    serve._import_structlog_without_rich()
    import gateway.daemon  # noqa: F401
gc.freeze()
gc.enable()
os.environ["COVERAGE_PROCESS_CONFIG"] = os.environ.pop("GATEWAYD_TEST_COVERAGE")
coverage.process_startup()
cli.main()
