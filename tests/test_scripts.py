"""`scripts/run`, in a copy of the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from gateway import __version__

ROOT = Path(__file__).parents[1]
# It stands for the Python of a virtual environment that has no wheel of ONNX Runtime.
PYTHON = """#!/bin/sh
echo "$@" >>"$0.calls"
case "$*" in *'[semantic]') echo 'No matching distribution found for onnxruntime'; exit 1;; esac
"""


def test_it_goes_on_without_an_extra_that_cannot_be_installed(tmp_path):
    for name in ("scripts", "conf"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (programs := tmp_path / ".venv" / "bin").mkdir(parents=True)
    (programs.parent / ".checkout").write_text(str(tmp_path))
    (programs / "python").write_text(PYTHON)
    (programs / "python").chmod(0o755)
    (programs / "gatewayd").symlink_to(Path(sys.executable).with_name("gatewayd"))

    def script(*words):
        env = os.environ | {"HOME": str(tmp_path)}
        return subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)

    for _ in range(2):
        done = script("scripts/run", "--version")
        assert (done.returncode, done.stdout.strip()) == (0, __version__), done.stderr
        assert "without the extra semantic" in done.stderr
    calls = (programs / "python.calls").read_text()
    assert (calls.count("[semantic]"), calls.count("[mcp]")) == (1, 1)

    asked_for = script("scripts/setup", "semantic")
    assert asked_for.returncode == 1 and "No matching distribution" in asked_for.stderr
