import subprocess
import sys

import pytest

from gateway.system.process_exit import NATIVE_THREAD

PROGRAM = """
import atexit, sys, threading
from gateway.system.process_exit import leave

atexit.register(print, "torn down")
threading.Thread(target=threading.Event().wait, name=sys.argv[1], daemon=True).start()
print("result")
leave(3)
"""


@pytest.mark.parametrize(
    ("thread", "output"), [(NATIVE_THREAD, "result\n"), ("other", "result\ntorn down\n")]
)
def test_only_a_native_thread_skips_the_teardown(thread, output):
    done = subprocess.run([sys.executable, "-c", PROGRAM, thread], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, output)
