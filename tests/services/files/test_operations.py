"""The six operations, through a real daemon."""

import hashlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.client import ClientError
from gateway.client.pi import FilesClient
from gateway.services.files.reads import INLINE_LIST_ENTRIES, INLINE_READ_BYTES
from gateway.services.files.writes import TemporaryNames
from tests.support.clients import Refusal


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def edits(*texts):
    return [{"oldText": o, "newText": n} for o, n in zip(texts[::2], texts[1::2], strict=True)]


def refusal(pi, operation, **payload):
    with pytest.raises(Refusal) as caught:
        pi.call(operation, **payload)
    return caught.value.code


def test_list_stat_and_read(daemon):
    pi, folder = daemon.pi(), daemon.workspace / "d"
    (folder / "sub").mkdir(parents=True)
    text = "a界😀é" * 3
    (folder / "text").write_text(text)
    (folder / "binary").write_bytes(b"ok\xff")
    for name in ("back\\slash", "line\nfeed", os.fsdecode(b"\xff")):
        (folder / name).touch()
    listing = pi.call("list", path="d/")
    assert not listing["truncated"]
    assert [(entry["name"], entry["type"]) for entry in listing["entries"]] == [
        *(("back\\slash", "file"), ("binary", "file"), ("sub", "directory"), ("text", "file"))
    ]
    assert not pi.call("list", path="d", maxEntries=4)["truncated"]
    assert pi.call("list", path="d", maxEntries=3)["truncated"]

    os.utime(folder / "text", ns=(0, 86_400_250_000_000))
    expected = {"type": "file", "size": 30, "modifiedAt": "1970-01-02T00:00:00.250Z"}
    assert pi.call("stat", path="d/text") == expected
    assert pi.call("stat", path="./")["type"] == "directory"

    assert pi.call("read", path="d/text", maxBytes=3)["content"] == "a"
    pages, offset = [], 0
    while not (pages and pages[-1]["eof"]):
        pages.append(pi.call("read", path="d/text", offset=offset, maxBytes=5))
        assert pages[-1]["bytesRead"] == len(pages[-1]["content"].encode()) <= 5
        offset += pages[-1]["bytesRead"]
    assert "".join(page["content"] for page in pages) == text
    end = {"content": "", "bytesRead": 0, "eof": True}
    assert pi.call("read", path="d/text", offset=2**64) == end
    assert refusal(pi, "read", path="d/text", offset=2) == "offset_inside_character"
    assert refusal(pi, "read", path="d/text", offset=1, maxBytes=2) == "page_too_small"
    assert refusal(pi, "read", path="d/binary") == "not_utf8"
    assert refusal(pi, "read", path=".") == "is_a_directory"
    assert refusal(pi, "read", path="missing") == "not_found"
    assert refusal(pi, "list", path="d/text") == "not_a_directory"
    assert refusal(pi, "stat", path="n" * 256) == "invalid_path"

    large = "界" * INLINE_READ_BYTES  # These two are finished in a thread, and logged once.
    (folder / "large").write_text(large)
    assert pi.call("read", path="d/large")["content"] == large
    for number in range(INLINE_LIST_ENTRIES + 1):
        os.link(folder / "text", folder / "sub" / f"{number:04}")
    listing = pi.call("list", path="d/sub", maxEntries=2)
    assert [entry["name"] for entry in listing["entries"]] == ["0000", "0001"]
    assert len(daemon.events(target="d/large")) == len(daemon.events(target="d/sub")) == 1


def test_search(daemon):
    pi = daemon.pi()
    for name, content in {
        ".gitignore": "ignored\n",
        ".git/note": "a.*b",
        ".hidden": "\ufeffa.*b",
        "binary": "a.*b\0",
        "back\\slash": "a.*b",
        "-src/ignored": "a.*b",
        "-src/one": "axb A.*B\r\n界 a.*b a.*b\r\n--files\n",
        "long": "x" + "😀" * 5000 + "far",
    }.items():
        (daemon.workspace / name).parent.mkdir(exist_ok=True)
        (daemon.workspace / name).write_text(content)

    def found(query, path="."):
        result = pi.call("search", path=path, query=query)
        assert not result["truncated"]
        return [(m["path"], m["line"], m["column"], m["text"]) for m in result["matches"]]

    one = ("-src/one", 2, 3, "界 a.*b a.*b")
    assert found("a.*b") == [one, (".hidden", 1, 1, "a.*b")]
    assert found("a.*b", "-src/") == found("a.*b", "-src/one") == [one]
    assert found("--files") == [("-src/one", 3, 1, "--files")]
    assert found("B\r\n界") == [("-src/one", 1, 8, "axb A.*B")]
    assert found("far") == [("long", 1, 5002, "x" + "😀" * 2047)]
    assert found("absent") == found("\0") == []
    assert len(found("\n", "-src")) == 3
    (daemon.workspace / "empty").mkdir()
    assert found("a", "empty") == []
    assert pi.call("search", path=".", query="a.*b", maxResults=1)["truncated"]
    assert refusal(pi, "search", path="missing", query="a") == "not_found"


def test_write_and_edit(daemon):
    pi, file = daemon.pi(), daemon.workspace / "new/deep/f"
    path = "new/deep/f"
    assert refusal(pi, "write", path=path, content="", create=False) == "not_found"
    assert refusal(pi, "write", path=path, content="", expectedDigest="0" * 64) == "not_found"
    assert refusal(pi, "edit", path=path, edits=edits("a", "b")) == "not_found"
    assert not (daemon.workspace / "new").exists()
    written = pi.call("write", path=path, content="界 aaa")
    assert written == {"created": True, "bytesWritten": 7, "digest": sha256(file.read_bytes())}

    for code, operation, payload in (
        ("already_exists", "write", {"content": "", "overwrite": False}),
        ("digest_mismatch", "write", {"content": "", "expectedDigest": "0" * 64}),
        ("digest_mismatch", "edit", {"edits": edits("界", ""), "expectedDigest": "0" * 64}),
        ("text_not_unique", "edit", {"edits": edits("aa", "b")}),
        ("text_not_found", "edit", {"edits": edits("界", "x", "界", "y")}),
        ("is_a_directory", "write", {"path": "new", "content": ""}),
        ("is_a_directory", "write", {"path": "other/", "content": ""}),
        ("not_a_directory", "write", {"path": f"{path}/under", "content": ""}),
    ):
        assert refusal(pi, operation, **{"path": path} | payload) == code
        assert file.read_text() == "界 aaa"
    chained = edits("界", "b", "b a", "c")
    edited = pi.call("edit", path=path, edits=chained, expectedDigest=written["digest"])
    assert edited == {"replacements": 2, "digest": sha256(b"caa")}

    for mode, kept in ((0o755, 0o755), (0o600, 0o600), (0o4755, 0o755)):
        file.chmod(mode)
        assert not pi.call("write", path=path, content="a")["created"]
        pi.call("edit", path=path, edits=edits("a", "b"))
        assert stat.S_IMODE(file.stat().st_mode) == kept
    if os.geteuid():
        file.chmod(0o444)
        assert refusal(pi, "write", path=path, content="") == "permission_denied"
    else:
        os.chown(file, 1234, 1234)
        pi.call("write", path=path, content="")
        assert (file.stat().st_uid, file.stat().st_gid) == (1234, 1234)
    assert os.listdir(file.parent) == ["f"]


def test_bytes_and_names_are_taken_literally(daemon):
    pi, file = daemon.pi(), daemon.workspace / "f"
    for content in (b"one\r\ntwo\nthree\r\n", b"\xef\xbb\xbfone\ntwo", b"\xe9 two\r"):
        file.write_bytes(content)
        pi.call("edit", path="f", edits=edits("two", "2"))
        assert file.read_bytes() == content.replace(b"two", b"2")

    file.write_bytes(b"alpha\r\nbeta")
    assert refusal(pi, "edit", path="f", edits=edits("alpha\nbeta", "x")) == "line_endings_differ"
    assert file.read_bytes() == b"alpha\r\nbeta"
    assert "line endings" in daemon.events(reason="line_endings_differ")[0]["detail"]

    names = [
        "-rf",
        "~",
        "$HOME",
        "a b ",
        "*[x]?{y}",
        "%2e%2e",
        "..x",
        "é",
        "e\u0301",
        "'\"😀\u2028",
    ]
    replacement = "$& $1 $$ \\1 \\g<0> %s {0}\0"
    for name in names:
        pi.call("write", path=f"{name}/{name}", content="(.*)")
        pi.call("edit", path=f"{name}/{name}", edits=edits("(.*)", f"{name}{replacement}"))
        assert (daemon.workspace / name / name).read_text() == f"{name}{replacement}"
        pi.call("write", path=f"{name}/{name}", content=name)
        [match] = pi.call("search", path=name, query=name)["matches"]
        assert match["path"] == f"{name}/{name}"
    assert set(names) < {entry["name"] for entry in pi.call("list", path=".")["entries"]}


def test_a_digest_guards_one_grant_against_another(daemon):
    counter = daemon.workspace / "counter"
    counter.write_text("0")

    def count(descriptor):
        done = 0
        with FilesClient(descriptor) as files:
            for _ in range(40):
                seen = files.read("counter").content
                try:
                    files.write(
                        "counter", str(int(seen) + 1), expected_digest=sha256(seen.encode())
                    )
                    done += 1
                except ClientError as error:
                    assert "has changed since" in str(error)
        return done

    with ThreadPoolExecutor() as pool:
        done = sum(pool.map(count, [daemon.grant(name)["pi"] for name in "abc"]))
    assert int(counter.read_text()) == done >= 40


def test_a_restart_removes_the_temporary_file_of_a_crash(tmp_path):
    crashed = TemporaryNames(tmp_path / "notes").temporary_name(str(tmp_path))
    (tmp_path / crashed.__enter__()).touch()
    (tmp_path / "kept").touch()
    TemporaryNames(tmp_path / "notes").sweep()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["kept", "notes"]


@pytest.mark.parametrize("is_repository", [True, False])
def test_search_obeys_no_gitignore_above_the_project(unstarted, is_repository):
    daemon, project = unstarted, unstarted.user_home / "project"
    daemon.git("init", "-q", cwd=daemon.user_home)
    (daemon.user_home / ".gitignore").write_text("*\n")  # As for a repository of dotfiles.
    daemon.make_repository(project) if is_repository else project.mkdir()
    (project / "src").mkdir()
    for name, content in {".gitignore": "*.log", "src/a": "needle", "src/a.log": "needle"}.items():
        (project / name).write_text(content)
    pi = daemon.start(cwd=project).pi(daemon.grant("a", project))
    for path in (".", "src"):
        found = pi.call("search", path=path, query="needle")["matches"]
        assert [match["path"] for match in found] == ["src/a"]
