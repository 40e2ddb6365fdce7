import os
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from gateway.system.errors import HostError
from gateway.system.paths import Paths
from gateway.system.private_files import make_private_directory
from gateway.system.sockets import Listener, is_served


def test_a_private_directory_is_made_tightened_or_refused(tmp_path):
    path = tmp_path / "a" / "b"
    make_private_directory(path)
    path.chmod(0o777)
    make_private_directory(path)
    assert [p.stat().st_mode & 0o777 for p in (path, path.parent)] == [0o700, 0o700]
    (tmp_path / "link").symlink_to(path)
    (tmp_path / "file").touch()
    for name in ("link", "file"):
        with pytest.raises(HostError, match="not a directory that you own"):
            make_private_directory(tmp_path / name)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a directory away")
def test_another_users_directory_is_refused(tmp_path):
    (tmp_path / "theirs").mkdir()
    os.chown(tmp_path / "theirs", 65534, -1)
    with pytest.raises(HostError, match="uid 65534"):
        make_private_directory(tmp_path / "theirs")


def test_where_ee_sockets_go():
    private = f"ee-{os.geteuid()}"
    assert Paths({"XDG_RUNTIME_DIR": "/tmp/x"}).ee == Path("/tmp/x/ee")
    assert Paths({"TMPDIR": "/x"}).ee == Path("/x", private)
    assert Paths({"XDG_RUNTIME_DIR": "/tmp/" + "x" * 90}).ee == Path("/tmp", private).resolve()
    assert Paths({"GATEWAYD_HOME": "/h", "XDG_RUNTIME_DIR": "/x"}).ee == Path("/h/ee")


async def test_a_live_socket_is_neither_taken_nor_removed_by_another_listener():
    with tempfile.TemporaryDirectory(dir="/tmp") as base:
        path = Path(base, "s")
        with closing(Listener.unix(path)) as first:
            with pytest.raises(HostError, match="another process"):
                Listener.unix(path)
            os.unlink(path)
            with closing(Listener.unix(path)):
                first.close()
                assert is_served(path)
        assert os.listdir(base) == []
