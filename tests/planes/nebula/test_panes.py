import sys

import pytest

from tests.support.clients import Closed, Refusal
from tests.support.daemon import eventually
from tests.support.needs import need_program
from tests.support.processes import is_alive

# Prints what it was sent, once it has `size` bytes, into the file `got`.
RECORDER = """
import os, sys, tty
tty.setraw(0)
print("\\x1b[?2004h\\x1b[?1hrecording", flush=True)
data = b""
while len(data) < int(sys.argv[1]):
    data += os.read(0, 65536)
open("got", "wb").write(data)
"""


@pytest.fixture
def nebula(daemon):
    return daemon.nebula()


def run(nebula, pane, command, **options):
    return nebula.call("pane.run", pane_id=pane, command=command, **options)["run"]


def settle(nebula, pane, **options):
    return nebula.call("pane.wait", pane_id=pane, state="settled", timeout_ms=20_000, **options)


def record(daemon, nebula, size):
    (daemon.workspace / "recorder.py").write_text(RECORDER)
    pane = nebula.new_pane()
    nebula.call("pane.prompt", pane_id=pane, text=f"{sys.executable} recorder.py {size}")
    eventually(lambda: "recording" in nebula.screen(pane))
    return pane


@pytest.mark.parametrize(
    ("shell", "file", "content"),
    [
        ("bash", ".bashrc", "read -t 0.5 eaten; PS1='mine> '; PROMPT_COMMAND='true'"),
        ("zsh", ".zshrc", "read -t 0.5 eaten; PS1='mine> '; precmd() { true }"),
        ("zsh", ".zshrc", "PS1='mine> '; mine() { true }; precmd_functions=(mine)"),
        ("zsh", ".zshrc", "setopt ksh_arrays no_unset; PS1='mine> '; preexec_functions=()"),
        (
            "fish",
            ".config/fish/config.fish",
            "fish_vi_key_bindings; function fish_prompt; echo 'mine> '; end",
        ),
        ("fish", ".config/fish/config.fish", "sleep 0.5; function fish_prompt; echo 'mine> '; end"),
    ],
)
def test_shells_keep_their_prompt_and_report(daemon, nebula, shell, file, content):
    need_program(shell)
    (daemon.user_home / ".local/share/fish/generated_completions").mkdir(parents=True)
    (daemon.user_home / file).parent.mkdir(parents=True, exist_ok=True)
    (daemon.user_home / file).write_text(content)
    (daemon.workspace / "sub dir").mkdir()
    pane = nebula.new_pane(shell=shell)
    assert run(nebula, pane, "echo once >> runs")["exit_code"] == 0  # Before the first prompt.
    assert (daemon.workspace / "runs").read_text() == "once\n"
    failed = run(nebula, pane, "cd 'sub dir'; sh -c 'exit 42'")
    assert (failed["state"], failed["exit_code"], failed["run_id"]) == ("failed", 42, 2)
    shown = nebula.panes()[pane]
    assert (shown["cwd"], shown["branch"]) == (str(daemon.workspace / "sub dir"), "main")
    assert (shown["task_state"], shown["state_change_seq"]) == ("idle", 5)
    assert "mine> " in nebula.screen(pane)
    assert run(nebula, pane, f"source ~/{file}; sh -c 'exit 7'")["exit_code"] == 7
    assert run(nebula, pane, "true")["exit_code"] == 0


@pytest.mark.parametrize("line", ["echo )", "echo $?", "for i in 1 2; do echo $i; done"])
def test_a_line_that_fish_cannot_parse_leaves_the_pane_usable(daemon, nebula, line):
    need_program("fish")
    (daemon.user_home / ".local/share/fish/generated_completions").mkdir(parents=True)
    pane = nebula.new_pane(shell="fish")
    with pytest.raises(Refusal, match=r"ran no command|use fish's syntax"):
        run(nebula, pane, line)
    assert nebula.panes()[pane]["task_state"] == "idle"
    assert run(nebula, pane, "sh -c 'exit 3'")["exit_code"] == 3

    nebula.call("pane.prompt", pane_id=pane, text="begin")  # More lines may follow a prompt.
    eventually(lambda: "begin" in nebula.screen(pane))
    nebula.call("pane.send_key", pane_id=pane, key="c", modifiers={"control": True})
    nebula.call("pane.wait", pane_id=pane, state="idle", timeout_ms=20_000)


def test_a_run_of_ten_seconds_reports_its_exit_code(nebula):
    pane = nebula.new_pane()
    waiting = nebula.begin("pane.run", pane_id=pane, command="sleep 10; (exit 3)")
    eventually(lambda: nebula.panes()[pane].get("active_run", {}).get("phase") == "started")
    eventually(lambda: nebula.panes()[pane]["running_program"] == "sleep")
    for method, params, code in [
        ("pane.run", {"command": "true"}, "run_in_progress"),
        ("pane.close", {}, "confirmation_required.*sleep"),
        ("pane.wait", {"state": "idle", "timeout_ms": 1}, "timeout"),
    ]:
        with pytest.raises(Refusal, match=code):
            nebula.call(method, pane_id=pane, **params)
    processes = nebula.call("pane.procs", pane_id=pane)["processes"]
    assert [(p["display_name"], p["depth"]) for p in processes] == [("bash", 0), ("sleep", 1)]
    assert [p["parent_pid"] for p in processes] == [None, processes[0]["pid"]]

    other = nebula.new_pane()
    with pytest.raises(Refusal, match="run_not_started") as refusal:
        run(nebula, other, "echo 'open")
    assert "echo 'open" in refusal.value.details["tail"]
    assert nebula.finish(waiting)["run"]["exit_code"] == 3


def test_an_unknown_exit_code_is_never_zero(nebula):
    pane = nebula.new_pane()
    assert run(nebula, pane, r"printf '\e]133;D;0\a'; sleep 0.1; false")["exit_code"] == 1
    with pytest.raises(Refusal, match="shell_integration_unavailable") as refusal:
        run(nebula, pane, "echo )")
    assert refusal.value.details["exit_code"] is None
    nebula.call("pane.send_key", pane_id=pane, key="c", modifiers={"control": True})
    assert run(nebula, pane, "true")["exit_code"] == 0  # The prompt after ^C is not its end.
    with pytest.raises(Refusal, match="timeout") as refusal:
        run(nebula, pane, "sleep 1", timeout_ms=500)
    assert nebula.panes(settle(nebula, pane))[pane]["last_run"]["exit_code"] == 0
    with pytest.raises(Refusal, match="exit_code_unavailable"):
        run(nebula, pane, "sh")
    with pytest.raises(Refusal, match="shell_integration_unavailable"):
        run(nebula, pane, "true")
    nebula.call("pane.prompt", pane_id=pane, text="exit")
    settle(nebula, pane)
    with pytest.raises(Refusal, match="run_aborted"):
        run(nebula, pane, "exit")
    with pytest.raises(Refusal, match="pane_exited"):
        settle(nebula, pane)

    plain = nebula.new_pane(shell="sh")
    nebula.call("pane.prompt", pane_id=plain, text="sleep 0.5; echo do''ne")
    settle(nebula, plain)
    assert "done" in nebula.screen(plain)


def test_a_wait_after_a_prompt_ends_with_that_command(nebula):
    pane = nebula.new_pane()
    split = nebula.call("pane.split", direction="left_right")["action"]["pane_id"]
    assert nebula.call("pane.run", pane_id=split, command="true", wait=False)["action"]["run_id"]
    for number in range(10):
        sent = nebula.call("pane.prompt", pane_id=pane, text=f"echo $(({number} + 100))")
        shown = nebula.panes(sent["snapshot"])[pane]
        assert shown["task_state"] == "running"
        settle(nebula, pane, after_seq=shown["state_change_seq"])
        assert str(number + 100) in nebula.screen(pane)
    for text in ("a\nb", "a\tb", "\x85", "界" * 11_000):
        with pytest.raises(Refusal, match="invalid_params"):
            nebula.call("pane.prompt", pane_id=pane, text=text)


def test_a_long_paste_arrives_exactly_even_in_copy_mode(daemon, nebula):
    text = ("界é🙂 #{x} \\ ;\t" * 2000).encode()[:32_760].decode(errors="ignore") + "\r\na\nb"
    expected = (
        b"\x1b[200~" + text.replace("\r\n", "\r").replace("\n", "\r").encode() + b"\x1b[201~\r"
    )
    pane = record(daemon, nebula, len(expected))
    daemon.tmux("copy-mode")
    assert nebula.call("pane.paste", pane_id=pane, text=text)["action"]["input"] == "paste"
    settle(nebula, pane)  # The recorder echoes nothing, and still got its Enter.
    assert (daemon.workspace / "got").read_bytes() == expected


def test_input_that_would_be_mangled_is_refused(daemon, nebula):
    pane = nebula.new_pane()
    run(nebula, pane, f"echo {'x' * 20_000} > long")
    assert (daemon.workspace / "long").stat().st_size == 20_001
    nebula.call("pane.prompt", pane_id=pane, text="cat")
    eventually(lambda: nebula.panes()[pane]["running_program"] == "cat")
    for method, text in (("pane.paste", "a\nb"), ("pane.prompt", "x" * 5000)):
        with pytest.raises(Refusal, match="unsafe_input_mode"):
            nebula.call(method, pane_id=pane, text=text)
    with pytest.raises(Refusal, match="invalid_params"):
        nebula.call("pane.paste", pane_id=pane, text="\x1b[201~id")


def test_keys(daemon, nebula):
    keys = [
        ({"key": "up", "repeat": 2}, b"\x1bOA\x1bOA"),
        ({"key": "left", "modifiers": {"control": True}}, b"\x1b[1;5D"),
        ({"key": "tab", "modifiers": {"shift": True}}, b"\x1b[Z"),
        ({"key": "f5"}, b"\x1b[15~"),
        ({"key": "a", "modifiers": {"control": True, "alt": True}}, b"\x1b\x01"),
    ]
    expected = b"".join(sent for _, sent in keys)
    pane = record(daemon, nebula, len(expected))
    with pytest.raises(Refusal, match="invalid_params"):
        nebula.call("pane.send_key", pane_id=pane, key="a")
    for params, sent in keys:
        assert nebula.call("pane.send_key", pane_id=pane, **params)["action"]["bytes_sent"] == len(
            sent
        )
    settle(nebula, pane)
    assert (daemon.workspace / "got").read_bytes() == expected

    pager = nebula.new_pane()
    need_program("less")
    nebula.call("pane.prompt", pane_id=pager, text="seq 1000 | less")
    eventually(lambda: nebula.screen(pager).rstrip().endswith("49\n:"))
    nebula.call("pane.send_key", pane_id=pager, key="down", repeat=3)
    eventually(lambda: nebula.screen(pager).rstrip().endswith("52\n:"))
    nebula.call("pane.send_key", pane_id=pager, key="end")
    eventually(lambda: "1000\n(END)" in nebula.screen(pager))


def test_a_slow_prompt_does_not_echo_a_command_twice(daemon, nebula):
    (daemon.user_home / ".bashrc").write_text("PS1='$(sleep 0.05)> '")
    pane = nebula.new_pane()
    run(nebula, pane, "true once")
    assert nebula.screen(pane).count("true once") == 1


def test_read_counts_rows_from_the_bottom(nebula):
    pane = nebula.new_pane()
    run(nebula, pane, "PS1='> '; seq 300; printf '%0250d\\n'; printf '%%end 1 1 1\\n%%exit\\n'")
    eventually(lambda: nebula.screen(pane).endswith(">"))
    read = nebula.call("pane.read", pane_id=pane, lines=6)
    assert read["text"] == f"300\n{'0' * 250}\n%end 1 1 1\n%exit\n>"
    assert (read["returned_lines"], read["truncated"], read["history_available"]) == (6, True, 256)
    whole = nebula.call("pane.read", pane_id=pane, lines=2000)
    assert (whole["returned_lines"], whole["truncated"]) == (306, False)


def test_exec(daemon, nebula):
    (daemon.workspace / "sub").mkdir()
    pane = nebula.new_pane()
    run(nebula, pane, "cd sub; export LATER=1")

    def execute(script, **options):
        return nebula.call("pane.exec", pane_id=pane, argv=["sh", "-c", script], **options)

    done = execute("pwd; echo $PEBREL_PANE_ID$LATER; printf '\\377' >&2; exit 3")
    assert (done["stdout"], done["exit_code"]) == (f"{daemon.workspace}/sub\n{pane}\n", 3)
    assert done["capture"]["stderr"]["encoding"] == "utf-8-lossy"
    done = execute("yes 界 | head -c 1000000", max_output_bytes=5)
    assert (done["stdout"], done["capture"]["stdout"]["total_bytes"]) == ("界\n", 1_000_000)
    done = execute("sleep 600 & echo $!; wait", timeout_ms=500)
    assert (done["timed_out"], done["success"], done["exit_code"]) == (True, False, None)
    eventually(lambda: not is_alive(int(done["stdout"])))
    done = execute("sleep 600 & echo $!")
    eventually(lambda: not is_alive(int(done["stdout"])))
    for argv, code in [
        (["no-such-program"], "exec_spawn_failed"),
        ([" "], "invalid_params"),
        (["echo", "a\0"], "invalid_params"),
        (["echo", "x" * 32_768], "invalid_params"),
    ]:
        with pytest.raises(Refusal, match=code):
            nebula.call("pane.exec", pane_id=pane, argv=argv)
    (daemon.workspace / "sub").rmdir()
    with pytest.raises(Refusal, match="exec_cwd_unavailable"):
        execute("true")


def test_revoke_ends_panes_execs_and_waits(daemon):
    nebula = daemon.nebula(daemon.grant(profile="trusted"))
    pane, pids = nebula.new_pane(), daemon.workspace / "pids"
    run(nebula, pane, "echo $$ > pids; (setsid nohup sleep 600 >/dev/null 2>&1 & echo $! >> pids)")
    script = "sleep 600 & echo $! >> pids; wait"
    calls = [
        nebula.begin("pane.wait", pane_id=pane, state="running", timeout_ms=60_000),
        nebula.begin("pane.exec", pane_id=pane, argv=["sh", "-c", script]),
    ]
    eventually(lambda: len(pids.read_text().split()) == 3)
    assert "--replace" in daemon.cli("grant", "a", status=1).stderr
    assert daemon.cli_json("revoke", "a")["ended"]["panes"] == 1
    assert not any(is_alive(int(pid)) for pid in pids.read_text().split())
    for call in calls:
        with pytest.raises(Refusal, match="grant_revoked"):
            nebula.finish(call)
    assert daemon.nebula().panes() == {}


def test_subscribers_get_each_change_that_they_may_see(daemon):
    a, b = (daemon.nebula(daemon.grant(name, profile="trusted")) for name in "ab")
    with a.begin("events.subscribe") as stream:
        revision = a.receive(stream)["result"]["current_revision"]
        assert a.receive(stream)["revision"] == revision
        run(b, b.new_pane(), "true")
        pane = a.new_pane()
        run(a, pane, "true")
        a.call("pane.close", pane_id=pane)
        states = []
        while panes := a.panes(a.receive(stream)["data"]):
            assert list(panes) == [pane]
            states.append(panes[pane]["task_state"])
        assert "running" in states
        daemon.admin().revoke("a")
        with pytest.raises(Closed):
            a.receive(stream)


def test_a_slow_subscriber_is_dropped_and_holds_nobody_up(unstarted):
    nebula = unstarted.start(strict=False).nebula()
    for _ in range(8):
        nebula.new_pane()
    with nebula.begin("events.subscribe") as stream:
        for number in range(200):
            with nebula.begin("tab.rename", tab_index=0, name=str(number)) as rename:
                assert b'"ok":true' in rename.read()
        received = 0
        with pytest.raises(Closed):
            while stream.read():
                received += 1
    assert 16 < received < 200


def test_a_shell_that_replaces_itself_is_not_running_for_ever(daemon, nebula):
    (daemon.user_home / ".zshrc").write_text("exec sh\n")
    pane = nebula.new_pane()
    assert run(nebula, pane, "(read -t 0.5; exit 3)")["exit_code"] == 3  # A fork is not nested.
    with pytest.raises(Refusal, match="exit_code_unavailable"):
        run(nebula, pane, "exec bash", timeout_ms=5000)
    daemon.kill()
    daemon.start()
    need_program("zsh")
    for silent in (pane, nebula.new_pane(shell="zsh")):
        with pytest.raises(Refusal, match="shell_integration_unavailable"):
            run(nebula, silent, "touch typed")
        nebula.call("pane.prompt", pane_id=silent, text="sleep 0.3; echo do''ne")
        settle(nebula, silent)
        assert "done" in nebula.screen(silent)
    assert not (daemon.workspace / "typed").exists()
