import os
import shutil

import pytest

from gateway.client import AdminClient, ClientError
from tests.support.clients import Refusal
from tests.support.daemon import eventually


def add(daemon, path):
    return daemon.admin().call("workspace.add", {"path": str(path)}, dict)["path"]


def test_home_is_served_only_when_named_and_workspaces_come_and_go(unstarted):
    unstarted.git("init", "-q", cwd=unstarted.user_home)
    daemon = unstarted.start(cwd=unstarted.user_home)
    assert daemon.admin().status().workspaces == []
    assert "name it" in daemon.cli("workspace", "add", cwd=daemon.user_home, status=1).stderr
    with pytest.raises(ClientError, match="in no workspace"):
        daemon.grant()
    for path, problem in (("none", "not a directory"), ("gw/state", "belongs to gatewayd")):
        with pytest.raises(ClientError, match=problem):
            add(daemon, daemon.base / path)

    (daemon.workspace / "sub").mkdir()
    (daemon.base / "link").symlink_to(daemon.workspace)
    daemon.cli("workspace", "add", cwd=daemon.workspace / "sub")
    assert add(daemon, daemon.base / "link") == str(daemon.workspace)
    add(daemon, daemon.user_home)
    listed = [workspace["path"] for workspace in daemon.cli_json("workspace", "list")]
    assert listed == [str(daemon.workspace), str(daemon.user_home)]

    grant = daemon.grant("a", daemon.base / "link" / "sub")
    assert grant["root"] == str(daemon.workspace)
    assert daemon.cli_json("workspace", "remove")["ended"]["grants"] == 2
    assert not os.path.exists(grant["ee"]["socket"])
    assert [g.workspace for g in daemon.admin().status().grants] == [str(daemon.user_home)]


def test_a_replaced_directory_is_refused_until_added_again(daemon):
    grant = daemon.grant()
    pi = daemon.pi(grant)
    daemon.ee(grant).call("write", content="kept")
    shutil.rmtree(daemon.workspace)
    daemon.make_repository(daemon.workspace)
    with pytest.raises(Refusal):
        pi.call("write", path="a", content="")
    daemon.stop()
    daemon.start(cwd=daemon.user_home)
    assert daemon.admin().status().workspaces[0].replaced
    with pytest.raises(Refusal, match="no longer the directory"):
        daemon.ee(grant).search("kept")
    with pytest.raises(ClientError, match="no longer the directory"):
        daemon.grant()
    add(daemon, daemon.workspace)
    assert [(g.name, g.generation) for g in daemon.admin().status().grants] == [("owner", 2)]
    assert len(daemon.ee().search("kept")["results"]) == 1


def test_a_linked_worktree_is_another_root_of_one_workspace(daemon):
    tree, forged = daemon.base / "tree", daemon.base / "forged"
    daemon.git("commit", "-qm", "first", "--allow-empty")
    daemon.git("worktree", "add", "-q", tree)
    assert add(daemon, tree) == str(daemon.workspace)
    grant = daemon.grant("a", tree)
    assert (grant["workspace"], grant["root"]) == (str(daemon.workspace), str(tree))
    daemon.pi(grant).call("write", path="a", content="")
    assert (tree / "a").exists() and not (daemon.workspace / "a").exists()
    daemon.ee(grant).call("write", content="shared")
    assert len(daemon.ee().search("shared")["results"]) == 1
    shutil.copytree(tree, forged)
    with pytest.raises(ClientError, match="in no workspace"):
        daemon.grant("b", forged)


def test_a_control_socket_has_no_way_up_and_expiry_closes_it(daemon):
    daemon.grant("sibling")
    control = AdminClient(daemon.workspace, socket=daemon.grant()["control_socket"])
    assert [grant.name for grant in control.status().grants] == ["a"]
    assert control.access().name == "a"
    for attempt, reason in (
        (lambda: control.grant("b"), "owner_only"),
        (lambda: control.call("stop", {}, dict), "owner_only"),
        (lambda: control.call("workspace.add", {"path": str(daemon.base)}, dict), "owner_only"),
        (lambda: control.revoke("sibling"), "unknown_grant"),
        (lambda: control.revoke("owner"), "unknown_grant"),
        (lambda: daemon.admin().revoke("owner"), "owner_grant"),
        (lambda: daemon.grant("owner"), "name_taken"),
        (lambda: daemon.grant(profile="none"), "unknown_profile"),
        (lambda: daemon.grant(write=["../x"]), "invalid_params"),
    ):
        with pytest.raises(ClientError) as refusal:
            attempt()
        assert refusal.value.code == reason
    assert control.access().generation == 1
    brief = daemon.grant("brief", ttl_seconds=2)
    eventually(lambda: daemon.events(event="grant.ended", grant="brief", reason="expired"))
    assert not os.path.exists(brief["control_socket"])
