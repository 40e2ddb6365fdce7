"""A program in a terminal of its own, as a person would run it."""

import os
import select
import subprocess
import termios

from tests.support.daemon import eventually


class Terminal:
    def __init__(self, argv, *, env, cwd):
        self.master, slave = os.openpty()
        self.resize(100, 30)
        self.seen = ""
        # `setsid --ctty` makes it the controlling terminal, which job control needs.
        # Tests that run in the background may have inherited an ignored Ctrl-C and hang-up.
        argv = ["setsid", "--ctty", "env", "--default-signal", *argv]
        self.process = subprocess.Popen(
            argv, stdin=slave, stdout=slave, stderr=slave, env=env, cwd=cwd
        )
        os.close(slave)

    def resize(self, columns, rows):
        termios.tcsetwinsize(self.master, (rows, columns))

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, text):
        """Wait for `text`, and return what was printed up to it."""

        def arrived():
            while text not in self.seen and select.select([self.master], [], [], 0)[0]:
                self.seen += os.read(self.master, 65536).decode(errors="replace")
            return text in self.seen

        try:
            eventually(arrived)
        except (AssertionError, OSError):
            raise AssertionError(f"no {text!r} in {self.seen!r}") from None
        before, _, self.seen = self.seen.partition(text)
        return before

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.master)
        try:
            self.process.wait(10)
        finally:
            self.process.kill()
