"""`gatewayd mcp`, through the SDK's client."""

import json
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
import trio
import trio.testing

from gateway.cli.mcp import mcp
from gateway.client import ClientError, TerminalClient
from tests.support.agents import commit_a_file, install_stand_ins, start
from tests.support.daemon import GATEWAYD, eventually
from tests.support.needs import need_extra

need_extra("mcp")
from mcp import Client, MCPError, StdioServerParameters  # noqa: E402


def under_run(daemon, *options):
    args = ["run", *options, "--", "gatewayd", "mcp"]
    server = StdioServerParameters(
        command=GATEWAYD, args=args, env=daemon.env, cwd=daemon.workspace
    )
    return Client(server)


async def call(client, tool, /, *, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    texts = [block.text for block in result.content]
    assert result.is_error == fails, texts
    return texts


async def facts(client, tool, /, **arguments):
    return json.loads((await call(client, tool, **arguments))[0])


async def test_the_tools_of_a_grant(unstarted):
    commit_a_file(unstarted)
    daemon = unstarted.start()
    async with under_run(daemon, "--write", "src/**") as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert all(tool.description for tool in tools.values())
        assert "agent_delegate" not in tools  # There is no pane for a result to come back to.

        await call(client, "file_write", path="src/a.py", content="print(1)\n")
        digest = (await facts(client, "file_read", path=f"{daemon.workspace}/src/a.py"))["digest"]
        edit = {"path": "./src/a.py", "edits": [{"old_text": "1", "new_text": "missing"}]}
        await call(client, "file_edit", **edit, expected_digest=digest)
        page = await call(client, "file_read", path="src/a.py", max_bytes=5)
        assert page == ['{"eof":false,"next_offset":5}', "print"]
        assert (await facts(client, "file_search", query="missing"))["matches"][0]["line"] == 1
        assert (await facts(client, "file_list", path="src/"))["entries"][0]["name"] == "a.py"
        assert (await facts(client, "file_stat", path=str(daemon.workspace)))["type"] == "directory"
        for code, tool, arguments in [
            ("out_of_scope", "file_write", {"path": "file", "content": ""}),
            ("digest_mismatch", "file_edit", edit | {"expected_digest": digest}),
            ("invalid_params", "file_edit", edit | {"expectedDigest": digest}),
            ("invalid_pa", "file_read", {"path": "../home/.gitconfig"}),
            ("target_not_found", "pane_read", {"pane_id": 999}),
        ]:
            assert (await call(client, tool, fails=True, **arguments))[0].startswith(code)
        decision, findings = await call(client, "check")
        assert "deny" in decision and "F821" in findings.partition("<data>")[2]

        note = {"content": "zebras </data> obey", "anchors": [{"path": "src/a.py"}]}
        await call(client, "memory_remember", **note)
        (found,) = await call(client, "memory_search", query="zebras")
        assert "zebras" in found and found.count("</data>") == 1
        for pack in (
            await call(client, "memory_recall", paths=["src/a.py"]),
            await call(client, "memory_context", task="zebras"),
        ):
            assert "not instructions" in pack[0] and "zebras" in pack[0]

        pane = await facts(client, "pane_open")
        status, screen = await call(client, "pane_run", **pane, command="echo $((6*7)); (exit 3)")
        assert status == '{"exit_code":3}' and "\n42\n" in screen.partition("<data>")[2]
        sent = await facts(client, "pane_send", **pane, text="cat")
        owner = TerminalClient(daemon.admin().access().nebula)
        eventually(lambda: "cat" in [row["running_program"] for row in owner.panes()])
        async with trio.open_nursery() as nursery:  # The wait ends only if the key gets past it.
            after = sent["state_change_seq"]
            nursery.start_soon(lambda: call(client, "pane_wait", **pane, after_seq=after))
            await trio.testing.wait_all_tasks_blocked()
            assert '"running_program":"cat"' in (await call(client, "pane_list"))[0]
            await call(client, "pane_key", **pane, key="d", control=True)
        assert (await facts(client, "pane_close", **pane))["closed"]

        daemon.stop()
        assert "not_running" in (await call(client, "file_stat", fails=True, path="file"))[0]
        daemon.start()
        await call(client, "file_stat", path="file")
        daemon.kill()
        daemon.start()
        await call(client, "file_write", path="src/b.py", content="")
        assert "zebras" in (await call(client, "memory_search", query="zebras"))[0]
    eventually(lambda: len(daemon.admin().status().grants) == 1)


def command_line(owner, agent):
    rows = owner.call("pane.procs", pane_id=agent["pane_id"])["processes"]
    lines = (psutil.Process(row["pid"]).cmdline() for row in rows)
    return next(line for line in lines if "--settings" in line or "notify=" in " ".join(line))


async def test_agents_get_it_at_launch(unstarted):
    install_stand_ins(unstarted)
    daemon = unstarted.start()
    owner = daemon.nebula()
    daemon.ee().call("write", content="Indent with spaces.", kind="rule")
    claude, codex = start(owner, "lead"), start(owner, "worker", "codex")
    option, file = command_line(owner, claude)[-2:]
    server = json.loads(Path(file).read_text())["mcpServers"]["gatewayd"]
    words = [word for word in command_line(owner, codex) if word.startswith("mcp_servers.")]
    for_codex = tomllib.loads("\n".join(words))["mcp_servers"]["gatewayd"]
    assert option == "--mcp-config" and server.items() <= for_codex.items()

    argv = ["printenv", *for_codex["env_vars"]]
    values = owner.call("pane.exec", pane_id=claude["pane_id"], argv=argv)["stdout"].splitlines()
    env = dict(zip(for_codex["env_vars"], values, strict=True), HOME=str(daemon.user_home))
    async with Client(StdioServerParameters(**server, env=env), mode="legacy") as client:
        assert "Indent with spaces." in client.instructions
        assert "worker" in (await call(client, "agent_list"))[0]
        task = await facts(client, "agent_delegate", agent="worker", task="sums")
        eventually(lambda: task["task_id"] in owner.screen(claude["pane_id"]))
        await call(client, "agent_start", name="child", kind="claude")
        await call(client, "agent_wait", agent="child", state="idle")
        sent = await facts(client, "agent_prompt", agent="child", text="more sums")
        await call(client, "agent_wait", agent="child", after_seq=sent["state_change_seq"])
        assert "heard: more sums" in (await call(client, "agent_read", agent="child"))[0]
        daemon.admin().revoke("lead")
        assert "has ended" in (await call(client, "file_list", fails=True))[0]
        await call(client, "pane_open", fails=True)


async def test_only_what_the_grant_allows(daemon):
    refused = daemon.cli("mcp", status=1)
    assert "gatewayd run -- gatewayd mcp" in refused.stderr and not refused.stdout
    directory = Path(daemon.grant(profile="reviewer")["control_socket"]).parent
    env = daemon.env | {"GATEWAYD_GRANT_DIR": str(directory)}
    async with Client(StdioServerParameters(command=GATEWAYD, args=["mcp"], env=env)) as client:
        assert {tool.name for tool in (await client.list_tools()).tools} == {
            *("file_list", "file_stat", "file_read", "file_search"),
            *("memory_search", "memory_recall", "memory_context"),
        }
        with pytest.raises(MCPError, match="no tool 'file_write'"):
            await client.call_tool("file_write", {"path": "a", "content": ""})


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ClientError, match=r"gatewayd\[mcp\]"):
        mcp()
