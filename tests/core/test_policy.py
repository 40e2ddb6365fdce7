import random

import pytest

from gateway.core.errors import Denied


def allowed(require, path):
    try:
        require(path)
    except Denied:
        return False
    return True


def rights(authority, path):
    read, write = allowed(authority.require_read, path), allowed(authority.require_write, path)
    assert read == authority.can_read(path)
    return "r" * read + "w" * write


async def test_protected_paths(core):
    (core.workspace / "ca.pem").write_text("-----BEGIN CERTIFICATE-----\n")
    (core.workspace / "tls.pem").write_text("-----BEGIN EC PRIVATE KEY-----\n")
    expected = {
        "": ".env a/.env.local .ENV id_rsa a/.ssh/config a.key tls.pem",
        "r": ".git .git/hooks/pre-commit a/.GIT/config .claude/settings.json .envrc",
        "rw": ".env.example ca.pem id_rsa.pub .gitignore .github/ci.yml .env/bin/python gw/run2",
    }
    async with core.running():
        agent, owner = (
            core.dispatcher.authorize(await core.grant("a")),
            core.dispatcher.authorize(core.owner),
        )
        for wanted, paths in expected.items():
            for path in paths.split():
                assert (rights(agent, path), rights(owner, path)) == (wanted, "rw"), path
        for path in ("gw/run", "gw/run/g/x/token", "gw/state/state.db", "gw/config.toml"):
            assert rights(agent, path) == rights(owner, path) == "", path
        assert not agent.can_read(".ssh", directory=True)
        with pytest.raises(Denied, match=r"rule protected.secrets: \*\*/.env\)"):
            agent.require_read("a/.env")


async def test_a_child_has_exactly_the_rights_that_it_shares_with_its_parent(core):
    choose = random.Random(1)
    globs = ["**", "**", "src", "*/*", "**/*.py", "!src/x", "!**/*.py", "{src,.git}/**"]
    paths = [d + n for d in ("", "src/", "src/x/", ".git/") for n in ("a.py", "b", ".env")]

    def profile():
        read, write = (tuple(choose.sample(globs, 3)) for _ in "rw")
        return {"read": read, "write": write, "trusted": choose.random() < 0.5}

    async with core.running():
        for _ in range(25):
            parent, rules = await core.grant("parent", **profile()), profile()
            grants = (
                parent,
                await core.grant("alone", **rules),
                await core.grant("c", parent, **rules),
            )
            for path in paths:
                above, alone, child = (
                    set(rights(core.dispatcher.authorize(g), path)) for g in grants
                )
                assert child == above & alone


async def test_gatewayds_own_installation_is_read_only(core, monkeypatch):
    installed = (str(core.workspace / ".venv"),)
    monkeypatch.setattr("gateway.system.installation.protected_paths", lambda: installed)
    async with core.running():
        agent = core.dispatcher.authorize(await core.grant("a"))
        assert (rights(agent, ".venv/bin/gatewayd"), rights(agent, ".venv2/x")) == ("r", "rw")
        with pytest.raises(Denied, match="part of gatewayd's installation") as denial:
            agent.require_write(".venv")
        assert denial.value.rule.name == "installation"
