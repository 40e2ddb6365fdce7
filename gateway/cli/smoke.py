"""`gatewayd smoke`: every socket of the running daemon, tried in a scratch workspace."""

import os
import shlex
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from gateway.cli.options import Json
from gateway.cli.output import counted, print_json, print_table, say
from gateway.client import AdminClient, ClientError, FilesClient, MemoryClient, TerminalClient
from gateway.planes.admin.wire import Granted, Revoked, WorkspaceInfo
from gateway.system.paths import Paths, workspace_hash

GRANT = "smoke"
GRANT_SECONDS = 600  # Ends the pane even if this process is killed outright.
ADMIN_SECONDS = 30
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_TEXT = "a smoke test was here\n"
_SECRET = "src/.env"


class Step(msgspec.Struct):
    """The outcome of one check, which is one row of the report."""

    socket: str
    check: str
    result: Literal["ok", "failed", "skipped"]
    detail: str = ""
    ms: float = 0


class Unexpected(Exception):
    """A wrong answer from the daemon."""


def smoke(*, json: Json = False) -> int:
    """Exercise every socket of the running daemon, refusals included, and leave nothing behind.

    It works in a scratch workspace of its own. Exits with 1 if a check fails.
    """
    if AdminClient(timeout=ADMIN_SECONDS).status().log_file != str(Paths().log_file):
        raise ClientError(
            "other_directories",
            "the daemon keeps its files elsewhere, so smoke could not clean up; run it outside "
            "any pane, with the HOME and XDG variables that the daemon has",
        )
    report = Report()
    with _signals_held(), _scratch_workspace(report) as root, _interruptible(), ExitStack() as held:
        SmokeTest(report, root, held).run()
    failed = sum(step.result == "failed" for step in report.steps)
    if json:
        print_json({"ok": not failed, "checks": report.steps})
    else:
        rows = [(s.socket, s.check, s.result, f"{s.ms:.0f}", s.detail) for s in report.steps]
        print_table([("SOCKET", "CHECK", "RESULT", "MS", "DETAIL"), *rows])
        advice = "failed; see `gatewayd doctor` and `gatewayd logs`"
        say(f"\n{counted(failed, 'checks')} {advice}" if failed else "\nevery socket works")
    return int(failed > 0)


class Report:
    """The outcomes of the checks so far."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    @property
    def last_passed(self) -> bool:
        return self.steps[-1].result == "ok"

    @contextmanager
    def check(self, socket: str, what: str) -> Iterator[Step]:
        """Record the block as one check. If it fails, the smoke test goes on with the next."""
        step = Step(socket, what, "ok")
        started = time.perf_counter()
        try:
            yield step
        except (ClientError, Unexpected, OSError) as error:
            step.result, step.detail = "failed", str(error)
        step.ms = round((time.perf_counter() - started) * 1000, 1)
        self.steps.append(step)

    def refusal(self, socket: str, what: str, code: str, attempt: Callable[[], object]) -> None:
        """Record a check that passes only if `attempt` is refused with `code`."""
        with self.check(socket, f"refuses {what}") as step:
            try:
                attempt()
            except ClientError as error:
                _expect(error.code == code, f"expected {code}, got {error.code}: {error}")
                step.detail = code
            else:
                raise Unexpected("it was allowed")

    def skip(self, socket: str, what: str, why: str) -> None:
        self.steps.append(Step(socket, what, "skipped", why))


def _expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unexpected(otherwise)


class SmokeTest:
    """The checks themselves: make a grant, use each of its sockets, revoke it, and try again."""

    def __init__(self, report: Report, root: Path, held: ExitStack) -> None:
        self._report, self._root, self._held = report, root, held
        self._admin = AdminClient(root, timeout=ADMIN_SECONDS)

    def run(self) -> None:
        report = self._report
        with report.check("admin", "grant, writing only src/**"):
            grant = self._admin.grant(GRANT, write=["src/**"], ttl_seconds=GRANT_SECONDS)
        if not report.last_passed:
            return
        files = self._files(grant)
        self._terminals(grant)
        self._memory(grant)
        control = self._control(grant)

        with report.check("admin", "revoke"):
            self._admin.revoke(GRANT)
        after = "a call after the revoke"
        if files:
            report.refusal("pi", after, "connection_lost", lambda: files.stat("src"))
        report.refusal("nebula", after, "connection_lost", TerminalClient(grant.nebula).panes)
        report.refusal("ee", after, "not_running", lambda: MemoryClient(grant.ee).call("echo"))
        report.refusal("control", after, "not_running", control.status)
        with report.check("nebula", "no pane outlives the revoke"):
            _expect(not TerminalClient(self._admin.access().nebula).panes(), "a pane is left")

    def _files(self, grant: Granted) -> FilesClient | None:
        report, path = self._report, "src/note.txt"
        with report.check("pi", "bind"):
            _expect(grant.pi, "the `agent` profile has no file actions")
            files = self._held.enter_context(FilesClient(grant.pi))
        if not report.last_passed:
            return None
        with report.check("pi", "write, edit, read"):
            files.write(path, _TEXT.upper())
            files.edit(path, [(_TEXT.upper(), _TEXT)])
            contents = {files.read(path).content, (self._root / path).read_text()}
            _expect(contents == {_TEXT}, "the file does not hold what was written")
        with report.check("pi", "stat, list"):
            _expect(files.stat(path).size == len(_TEXT), "the size is wrong")
            _expect("note.txt" in [e.name for e in files.list("src").entries], "it is not listed")
        with report.check("pi", "search"):
            _expect([m.path for m in files.search("smoke").matches] == [path], "wrong matches")
        report.refusal("pi", "a write out of scope", "out_of_scope", lambda: files.write("x", ""))
        report.refusal("pi", "a protected path", "protected_path", lambda: files.read(_SECRET))
        report.refusal("pi", "a path that leaves", "invalid_path", lambda: files.stat(".."))
        report.refusal(
            "pi", "a spent handle", "connection_lost", lambda: FilesClient(grant.pi).close()
        )
        return files

    def _terminals(self, grant: Granted) -> None:
        report = self._report
        terminals = TerminalClient(grant.nebula)
        stranger = TerminalClient(replace(grant.nebula, token=os.urandom(16).hex()))
        report.refusal("nebula", "a wrong token", "connection_lost", stranger.panes)
        with report.check("nebula", "open and read a pane"):
            pane = terminals.call("tab.new", cwd=str(self._root))["action"]["pane_id"]
            _expect([p["id"] for p in terminals.panes()] == [pane], "it does not see just its own")
            terminals.call("pane.read", pane_id=pane, lines=5)
        if not report.last_passed:
            report.skip("nebula", "commands in the sandbox", "there is no pane")
            return

        def shell(line: str) -> str:
            return str(terminals.call("pane.exec", pane_id=pane, argv=["sh", "-c", line])["stdout"])

        with report.check("nebula", "run a command in the sandbox"):
            _expect(shell("echo hello > src/out && cat src/out") == "hello\n", "wrong output")
        with report.check("nebula", "the sandbox stops a write out of scope"):
            _expect(shell("touch stray; echo tried") == "tried\n", "the command did not run")
            _expect(not (self._root / "stray").exists(), "the file was written")
        with report.check("nebula", "the sandbox hides a protected path"):
            _expect(shell(f"cat {_SECRET}; echo tried") == "tried\n", "the file was read")

    def _memory(self, grant: Granted) -> None:
        report = self._report
        memory = MemoryClient(grant.ee, GRANT)

        def search() -> list[str]:
            return [
                h["id"] for h in memory.call("search", query="smoke", mode="lexical")["results"]
            ]

        with report.check("ee", "search a new store"):
            _expect(not search(), "an empty store had results")
        with report.check("ee", "write, and find it again") as step:
            if memory.call("capabilities")["embeddings"] == "cold":
                step.result, step.detail = "skipped", "a write would load or download the model"
            else:
                _expect([memory.call("write", content=_TEXT)["id"]] == search(), "it is not found")
        report.refusal(
            "ee",
            "a memory that holds a token",
            "daemon_secret_refused",
            lambda: memory.call("write", content=grant.nebula.token),
        )
        elsewhere = MemoryClient(replace(grant.ee, workspace_id=f"{self._root}-other"), GRANT)
        report.refusal(
            "ee",
            "a wrong workspace",
            "daemon_method_unauthorized",
            lambda: elsewhere.call("search", query="smoke", mode="lexical"),
        )

    def _control(self, grant: Granted) -> AdminClient:
        control = AdminClient(self._root, socket=grant.control_socket, timeout=ADMIN_SECONDS)
        with self._report.check("control", "status shows only its own grant"):
            _expect([g.name for g in control.status().grants] == [GRANT], "it shows others")
        self._report.refusal(
            "control", "an owner's method", "owner_only", lambda: control.grant("wider")
        )
        return control


@contextmanager
def _scratch_workspace(report: Report) -> Iterator[Path]:
    admin = AdminClient(timeout=ADMIN_SECONDS)
    with tempfile.TemporaryDirectory(prefix="gatewayd-smoke-") as directory:
        root = Path(directory).resolve()
        (root / "src").mkdir()
        (root / _SECRET).write_text("NOT_A_SECRET=1\n")
        admin.call("workspace.add", {"path": str(root)}, WorkspaceInfo)
        try:
            yield root
        finally:
            with report.check("admin", "remove the scratch workspace"):
                try:
                    admin.call("workspace.remove", {"path": str(root)}, Revoked)
                except ClientError as error:
                    command = shlex.join(["gatewayd", "workspace", "remove", str(root)])
                    raise Unexpected(f"{error}; later, run: {command}") from None
                finally:
                    _delete_what_a_workspace_keeps(str(root))


def _delete_what_a_workspace_keeps(workspace: str) -> None:
    paths, name = Paths(), workspace_hash(workspace)
    for file in (paths.data / "memory").glob(f"{name}.db*"):
        file.unlink()
    (paths.git_pointers / name).unlink(missing_ok=True)
    for folder in (paths.cache / "homes" / name, paths.runtime / "nebula" / name):
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _signals_held() -> Iterator[None]:
    """Hold signals back until the block ends, so that setup and cleanup run to their end."""

    def interrupt(*_: object) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # A second must not cut the clean-up.
        raise KeyboardInterrupt

    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    handlers = {number: signal.signal(number, interrupt) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


@contextmanager
def _interruptible() -> Iterator[None]:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
