"""What a test can do without. It is then skipped, but in CI it fails."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.daemon import PROGRAMS

TOOLS = Path(__file__).parents[2] / ".tools"


def need(is_there, what):
    if not is_there:
        if os.environ.get("GATEWAYD_TEST_EVERYTHING"):
            pytest.fail(f"it needs {what}", pytrace=False)
        pytest.skip(f"it needs {what}", allow_module_level=True)


def need_program(name):
    need(path := shutil.which(name, path=PROGRAMS), f"the program {name}")
    return path


def need_tool(name):
    """The absolute path of pnpm, husky, mise, uv, pre-commit, git-lfs or node.

    They are where scripts/test installs them. pnpm and husky need `node` on the PATH.
    """
    if name in ("pnpm", "husky"):
        need_program("node")
    folders = [TOOLS / name / "node_modules/.bin", TOOLS / name / "usr/bin"]
    folders += [Path(sys.executable).parent, PROGRAMS]
    path = shutil.which(name, path=":".join(map(str, folders)))
    need(path, f"{name}, which scripts/test installs")
    return path


def with_tool(daemon, name):
    """Start the daemon again, with that tool on its PATH."""
    daemon.stop()
    daemon.env["PATH"] += f":{os.path.dirname(need_tool(name))}"
    daemon.start()


def need_installed(path):
    """What scripts/test installs at this path under .tools."""
    need((TOOLS / path).exists(), f".tools/{path}, which scripts/test installs")
    return TOOLS / path


def need_extra(name):
    module = {"semantic": "onnxruntime", "mcp": "mcp"}[name]
    need(find_spec(module), f"the extra {name}")
