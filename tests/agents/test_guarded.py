"""Each real agent under `guarded`, against the scripted model at its maker's own name."""

import json
from contextlib import closing

from tests.agents.conftest import Bench
from tests.support.agents import commit_a_file
from tests.support.internet import Internet
from tests.support.real_agents import ANTHROPIC_KEY, URL, VARIABLES, programs_path, set_up_home

KEYS = {
    "ANTHROPIC_API_KEY": ANTHROPIC_KEY,
    "OPENAI_API_KEY": "sk-made-up-for-openai-0123456789",
    "GEMINI_API_KEY": "made-up-for-gemini-0123456789",
}
OPENAI = "api.openai.com", "authorization", f"Bearer {KEYS['OPENAI_API_KEY']}"
EXPECTED = {
    "claude": ("api.anthropic.com", "x-api-key", ANTHROPIC_KEY),
    "gemini": ("generativelanguage.googleapis.com", "x-goog-api-key", KEYS["GEMINI_API_KEY"]),
} | dict.fromkeys(("codex", "opencode", "pi"), OPENAI)
# Codex's own login is a file, so to take its key from the variable it needs a provider.
CODEX = (
    'model_provider = "keyed"\n'
    'model_providers.keyed = {name = "OpenAI", env_key = "OPENAI_API_KEY",'
    ' base_url = "https://api.openai.com/v1", supports_websockets = true}\n'
)


def use_the_makers_hosts(home):
    (home / ".codex/auth.json").unlink()
    for name, old, new in (
        (".codex/config.toml", f'openai_base_url = "{URL}/v1"\n', CODEX),
        (".config/opencode/opencode.json", URL, "https://api.openai.com"),
        (".pi/agent/models.json", URL, "https://api.openai.com"),
        (".pi/agent/models.json", json.dumps("made-up"), json.dumps("$OPENAI_API_KEY")),
    ):
        (home / name).write_text((home / name).read_text().replace(old, new))


def test_a_turn_reaches_the_model_with_a_key_that_is_nowhere_inside(unstarted, kind):
    daemon = unstarted
    daemon.env |= {name: v for name, v in VARIABLES.items() if v != URL} | KEYS
    daemon.env["PATH"] = f"{programs_path()}:{daemon.env['PATH']}"
    set_up_home(daemon.user_home, daemon.workspace)
    use_the_makers_hosts(daemon.user_home)
    commit_a_file(daemon)
    # OpenCode fetches its plugin library at start, and would wait for an answer.
    daemon.configure('profiles.guarded.hosts = ["!registry.npmjs.org"]\n')
    with closing(Internet(daemon.base / "internet")) as internet:
        internet.connect(daemon)
        bench = Bench(daemon.start(), internet)
        bench.start(kind, "a", "--profile", "guarded")
        ends = " ".join(f"-e '{key[-20:-1]}[{key[-1]}]'" for key in KEYS.values())
        places = "/proc/[0-9]*/environ /proc/[0-9]*/cmdline ~ /tmp $GATEWAYD_GRANT_DIR"
        search = f"grep -rsl {ends} {places}; echo searched $GATEWAYD_GRANT_KEY"
        (daemon.workspace / "search").write_text(search)
        result = bench.result_of("run sh search")
        assert "searched" in result and "/proc" not in result and str(daemon.base) not in result

        host, header, value = EXPECTED[kind]
        turns = [r for r in internet.seen("request") if "content-type" in r["headers"]]
        assert {(r["tls"], r["headers"]["host"], r["headers"][header]) for r in turns} == {
            (True, host, value)
        }
        assert f"{host}:443" in [c["target"] for c in daemon.cli_json("agent", "log", "a")["hosts"]]
