import errno
import os
import shutil
import time
from contextlib import closing
from itertools import count
from pathlib import Path

import msgspec
import pytest

from gateway.client.log import follow_batches, read_events
from gateway.core.audit import AuditLog, RequestEvent, fault
from gateway.core.config import Log
from gateway.core.errors import StorageError
from gateway.core.log_file import Entry, LogFile
from tests.support.clients import Refusal


def open_log(path, settings):
    return closing(LogFile(path, path.parent.with_name(f"{path.parent.name}-position"), settings))


def numbers_in(path):
    return [event["number"] for event in read_events(path) if event["event"] == "e"]


def test_rotation_keeps_the_newest_events_whole_and_in_order(tmp_path):
    path = tmp_path / "log"
    with open_log(path, Log(max_bytes=4096, keep=2)) as file:
        for number in range(500):
            AuditLog(file).info("e", number=number, text="\udcff\n")
    assert sorted(os.listdir(tmp_path)) == ["log", "log.1", "log.2"]
    assert all(p.stat().st_size <= 4096 for p in tmp_path.iterdir())
    numbers = numbers_in(path)
    assert len(numbers) > 60 and numbers == list(range(numbers[0], 500))


def test_a_follower_that_rotations_overtake_loses_nothing(tmp_path, monkeypatch):
    path, numbers = tmp_path / "log", count()

    def write(events):
        for _ in range(events):
            AuditLog(file).info("e", number=next(numbers), text="x" * 1000)

    def open_after_rotations(*args):
        monkeypatch.undo()
        write(10)
        return Path.open(*args)

    with open_log(path, Log(max_bytes=4096)) as file, closing(follow_batches(path)) as news:
        write(1)
        seen = list(next(news))
        write(1)
        monkeypatch.setattr(Path, "open", open_after_rotations)
        seen += next(news)
    assert [event["number"] for event in seen] == list(range(12))


def test_a_file_that_was_moved_or_deleted_is_begun_again(tmp_path, monkeypatch):
    monkeypatch.setattr("gateway.core.log_file._LOOK_SECONDS", 0)
    path = tmp_path / "log"
    with open_log(path, Log()) as file:
        AuditLog(file).info("before")
        for lose in (path.unlink, lambda: path.rename(tmp_path / "old")):
            lose()
            AuditLog(file).info("after")
            assert [event["event"] for event in read_events(path)] == ["log.gap", "after"]


def test_a_line_cut_by_a_crash_spoils_no_other(tmp_path):
    (tmp_path / "log").write_text('{"event":"cu')
    with open_log(tmp_path / "log", Log()) as file:
        AuditLog(file).info("next")
    assert [event["event"] for event in read_events(tmp_path / "log")] == ["next"]


@pytest.mark.parametrize(("call", "code"), [("write", errno.ENOSPC), ("open", errno.EMFILE)])
def test_a_failing_log_refuses_changes_and_loses_nothing(tmp_path, monkeypatch, call, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    with open_log(tmp_path / "log", Log(max_bytes=4096, keep=3)) as file:
        with monkeypatch.context() as patch:
            patch.setattr(os, call, fail)
            for number in range(70):
                AuditLog(file).info("e", number=number)
            with pytest.raises(StorageError, match="changes are refused"):
                file.require_room_for_change()
        file.require_room_for_change()
    assert numbers_in(tmp_path / "log") == list(range(70))


def test_a_fault_leaves_out_the_exceptions_text():
    assert fault(ExceptionGroup("", [KeyError("content")])) == {
        "exception": "KeyError",
        "stack": [],
    }


def test_each_request_is_one_event_and_no_secret_or_content_is_kept(daemon):
    grant = daemon.grant(profile="trusted")
    token, handle = grant["nebula"]["token"], grant["pi"]["binding"]["capabilityHandle"]
    pi, ee, nebula = daemon.pi(grant), daemon.ee(grant), daemon.nebula(grant)
    pi.call("write", path="a.txt", content="marmalade")
    with pytest.raises(Refusal):
        pi.call("read", path="missing")
    ee.call("write", content="marmalade")
    ee.search("marmalade")
    ee.request("telemetry", {}, workspace_id="/")
    nebula.call("pane.prompt", pane_id=nebula.new_pane(), text="true marmalade")
    status = daemon.cli("status", "--json").stdout
    daemon.stop()

    events = daemon.events(event="request", grant="a")
    assert [(e["plane"], e["method"], e["outcome"]) for e in events] == [
        ("pi", "bind", "ok"),
        ("pi", "fs.write", "ok"),
        ("pi", "fs.read", "error"),
        ("ee", "ee.daemon.write", "ok"),
        ("ee", "ee.daemon.search", "ok"),
        ("ee", "ee.daemon.telemetry", "denied"),
        ("nebula", "tab.new", "ok"),
        ("nebula", "pane.prompt", "ok"),
    ]
    for event in msgspec.convert(events, list[RequestEvent]):
        assert (event.peer_uid, event.peer_pid) == (os.geteuid(), os.getpid())
        assert (event.workspace, event.generation) == (str(daemon.workspace), 1)
    assert events[1]["target"] == "a.txt"
    shown = status + daemon.cli("logs", "--json").stdout
    assert not [word for word in (token, handle, "marmalade") if word in shown]
    files = {p: p.read_bytes() for p in daemon.base.rglob("*") if p.is_file()}
    assert [p.name for p, data in files.items() if token.encode() in data] == ["token"]
    assert [p for p, data in files.items() if handle.encode() in data] == []


def holes(events):
    """The numbers that are missing, and that no gap event owns up to."""
    numbers = [event["seq"] for event in events]
    assert numbers == sorted(set(numbers))
    gaps = [range(e["first_seq"], e["last_seq"] + 1) for e in events if "first_seq" in e]
    return set(range(1, numbers[-1])) - set(numbers) - {seq for gap in gaps for seq in gap}


@pytest.mark.parametrize("flood", ["missing", ".env"])
def test_one_grants_flood_pushes_out_no_others_denial(unstarted, flood):
    unstarted.configure("[log]\nmax_bytes = 4096\nkeep = 1")
    daemon = unstarted.start(strict=False)
    for name, path in (("quiet", "id_rsa"), ("greedy", "a.key")):
        with pytest.raises(Refusal, match="protected_path"):
            (pi := daemon.pi(daemon.grant(name))).call("read", path=path)
    daemon.admin().revoke("quiet")
    for _ in range(1200):  # As denials, these are more than even its own files hold.
        with pytest.raises(Refusal):
            pi.call("stat", path="/".join(["a" * 200] * 5 + [flood]))
    daemon.kill()
    daemon.start()
    denials = daemon.cli("logs", "--denied", "--json").stdout
    assert ('"id_rsa"' in denials, '"a.key"' in denials) == (True, flood == "missing")
    assert holes(daemon.events()) == set()
    assert sum(path.stat().st_size for path in (daemon.home / "state/log").iterdir()) < 2.1 * 2**20


def test_the_numbers_go_on_and_whatever_is_lost_is_a_gap(tmp_path, monkeypatch):
    path = tmp_path / "log"

    def fail(*_):
        raise OSError(errno.ENOSPC, "full")

    def gaps():
        assert holes(list(read_events(path))) == set()
        return [(e["reason"], e.get("lost")) for e in read_events(path) if e["event"] == "log.gap"]

    for lose in (lambda: None, path.unlink):  # While no daemon runs.
        with open_log(path, Log()) as file:
            AuditLog(file).info("e")
        lose()
    with open_log(path, Log()) as file:
        AuditLog(file).info("e")
        assert gaps() == [("file_removed", None)]
        os.truncate(path, 0)  # As logrotate's `copytruncate` does.
        AuditLog(file).info("e")
        assert gaps() == [("file_removed", None)]
        monkeypatch.setattr(os, "write", fail)
        for _ in range(3):
            AuditLog(file).info("e")
    monkeypatch.undo()
    with open_log(path, Log()) as file:
        AuditLog(file).info("e")
    assert gaps() == [("file_removed", None), ("unwritable", 3)]


def test_kept_denials_go_by_age_alone(tmp_path):
    for name, days in (("denials-old.jsonl", 31), ("denials-new.jsonl", 29)):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - days * 86400,) * 2)
    with open_log(tmp_path / "log", Log()):
        assert sorted(os.listdir(tmp_path)) == ["denials-new.jsonl", "log"]


def test_events_wait_while_the_deleted_log_cannot_be_made_again(tmp_path):
    path = tmp_path / "logs" / "log"
    with open_log(path, Log()) as file:
        shutil.rmtree(path.parent)
        path.parent.write_text("in the way")
        AuditLog(file).info("e", number=1)
        with pytest.raises(StorageError, match="changes are refused"):
            file.require_room_for_change()
        path.parent.unlink()
        file.require_room_for_change()
    assert numbers_in(path) == [1]


def test_an_event_that_fits_only_in_part_is_written_whole_later(tmp_path, monkeypatch):
    write = os.write
    with open_log(tmp_path / "log", Log()) as file:
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", lambda fd, data: write(fd, data[:9]))
            AuditLog(file).info("e", number=1)
        assert (tmp_path / "log").read_bytes() == b""
        AuditLog(file).info("e", number=2)
    assert numbers_in(tmp_path / "log") == [1, 2]


def test_a_denial_is_kept_once_however_often_the_log_fails(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EFBIG, "too large")

    with open_log(tmp_path / "log", Log()) as file:
        monkeypatch.setattr(file, "_write", fail)
        file.append(Entry(b'{"event":"denial"}', "key", is_denial=True))
        for number in range(5):
            AuditLog(file).info("e", number=number)
    assert len((tmp_path / "denials-key.jsonl").read_text().splitlines()) == 1
