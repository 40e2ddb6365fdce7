"""A key reaches its hosts, and no sandbox, log or disk."""

import base64
import subprocess

import pytest

from tests.support.agents import commit_a_file

CURL = "curl -sS -m 60"
KEY = "tok-0123456789-the-real-key"
CONFIG = """
[keys.api]
variable = "API_KEY"
hosts = ["api.example.test", "a.b.example.test"]
[profiles.keyed]
hosts = ["*.example.test"]
keys = ["api"]
pass_env = ["COPY"]
ask = false
"""
KEYED = "--profile", "keyed"
WITH_KEY = f'{CURL} -H "Authorization: Bearer $API_KEY"'


@pytest.fixture
def keyed(unstarted, shell):
    unstarted.env |= {"API_KEY": KEY, "COPY": f"again {KEY}"}
    unstarted.configure(CONFIG)
    return shell(*KEYED)


def last_authorization(internet):
    return internet.seen("request")[-1]["headers"].get("authorization")


def test_the_key_goes_only_to_its_hosts_and_comes_back_from_none(keyed, shell, internet):
    placeholder = keyed("echo $API_KEY")
    for options in ("", "--noproxy '*'"):
        echoed = keyed(f"{WITH_KEY} {options} -i --compressed https://api.example.test/echo")
        assert last_authorization(internet) == f"Bearer {KEY}"
        assert echoed.count(f"Bearer {'*' * len(KEY)}") == 2 and KEY not in echoed
    echoed = keyed(f"{CURL} -u me:$API_KEY https://api.example.test/echo")
    login = base64.b64encode(f"me:{KEY}".encode()).decode()
    assert last_authorization(internet) == f"Basic {login}" and login not in echoed
    assert "compressed its" in keyed(f"{WITH_KEY} --compressed https://api.example.test/compressed")
    by_the_system = "env -u SSL_CERT_FILE -u CURL_CA_BUNDLE"
    assert keyed(f"{by_the_system} {CURL} https://api.example.test/hello").startswith("hello")

    for url in ("https://www.example.test", "http://api.example.test"):
        keyed(f"{WITH_KEY} {url}/hello")
        assert last_authorization(internet) == f"Bearer {placeholder}"
    other = shell(*KEYED, name="b")
    other(f"API_KEY={placeholder}; {WITH_KEY} https://api.example.test/hello")
    assert last_authorization(internet) == f"Bearer {placeholder}"
    issuers = keyed(f"{CURL} -v https://{{api,www}}.example.test/hello | : ; true")
    assert "issuer: O=gatewayd proxy" in issuers and "issuer: O=tests" in issuers

    seen = len(internet.seen("request"))
    api = "https://api.example.test/hello"
    assert "is not trusted" in keyed(f"{WITH_KEY} https://a.b.example.test/hello")
    assert "cannot go over" in keyed(f"{WITH_KEY} -H 'Host: www.other.test' {api}")
    assert "needs a path" in keyed(f"{WITH_KEY} --request-target https://www.other.test/ {api}")
    assert "TRACE" in keyed(f"{WITH_KEY} -X TRACE {api}")
    assert keyed(f"{WITH_KEY} -i -H 'Upgrade: websocket' {api} | grep -c '^HTTP/1.1 426'") == "1"
    keyed(f"{WITH_KEY} --cacert {internet.authority} {api}")
    assert len(internet.seen("request")) == seen
    assert "proxy_not_trusted" in {reason for _, reason in keyed.fates(15)}

    search = f"grep -rsl {KEY[:9]}'{KEY[9:]}'"
    assert keyed(f"{search} /proc/[0-9]*/environ ~ /tmp $GATEWAYD_GRANT_DIR; echo $COPY") == (
        f"again {placeholder}"
    )
    home = keyed.daemon.home
    assert subprocess.run(["grep", "-rl", KEY, home], capture_output=True).stdout == b""
    assert (home / "state/proxy-ca.key").stat().st_mode & 0o777 == 0o600


def test_requests_stream_and_share_a_connection(keyed, internet):
    keyed.type(f"{WITH_KEY} -N https://api.example.test/stream")
    assert "second" not in keyed.shows("first")
    internet.release("more")
    keyed.shows("second")
    upload = f"head -c 3000000 /dev/zero | {WITH_KEY} -X POST -T - https://api.example.test/count"
    assert keyed(upload) == "3000000"
    keyed(f"{WITH_KEY} https://api.example.test/hello https://api.example.test/hello")
    first, second = internet.seen("request")[-2:]
    assert first["client_port"] == second["client_port"] and first["headers"] == second["headers"]
    strict = (
        "import ssl, urllib.request as u; c = ssl.create_default_context();"
        "c.verify_flags |= ssl.VERIFY_X509_STRICT;"
        "print(u.urlopen('https://api.example.test/hello', context=c).status)"
    )
    assert keyed(f'python3 -c "{strict}"') == "200"
    whole_url = "--request-target https://api.example.test/hello http://api.example.test"
    assert keyed(f"{WITH_KEY} {whole_url}") == "hello from api.example.test"
    assert internet.seen("request")[-1]["tls"] and last_authorization(internet) == f"Bearer {KEY}"

    (internet.folder / "more").unlink()
    for scheme in ("http", "https"):  # Its end is logged, although the host stays silent.
        assert keyed(f"{WITH_KEY} -N -m 2 {scheme}://api.example.test/stream").startswith("first")
    assert {reason for _, reason in keyed.fates(7)} == {"ok"}


def test_git_pushes_with_a_hidden_token(keyed, internet):
    daemon = keyed.daemon
    commit_a_file(daemon)
    daemon.git("clone", "-q", "--bare", ".", internet.folder / "git/private")
    script = (
        "cd /tmp && git clone -q https://me:$API_KEY@api.example.test/git/private && cd private && "
        "head -c 2000000 /dev/urandom > large && git add . && git commit -qm large && git push -q"
    )
    assert keyed(script) == ""
    assert daemon.git("log", "-1", "--format=%s", cwd=internet.folder / "git/private") == "large\n"
    assert base64.b64decode(last_authorization(internet).split()[1]) == f"me:{KEY}".encode()


def test_a_restart_that_loses_a_key_says_how_to_supply_it(keyed, internet):
    daemon, request = keyed.daemon, f"{WITH_KEY} https://api.example.test/hello"
    daemon.kill()
    daemon.start()
    assert keyed(request) == "hello from api.example.test"

    daemon.stop()
    daemon.env["API_KEY"] = "the-key-of-another-account"
    daemon.start()
    assert "gatewayd keys --supply" in daemon.events(event="key.lost")[0]["detail"]
    assert "gatewayd keys --supply" in keyed(request)
    assert "another-account" not in keyed("env")
    assert "lost" in daemon.cli("keys", status=1).stdout
    daemon.cli("keys", "--supply", env=daemon.env | {"API_KEY": ""}, status=1)
    (key,) = daemon.cli_json("keys", "--supply", env=daemon.env | {"API_KEY": f"{KEY}-2"})
    assert (key["grant"], key["variable"], key["lost"]) == ("a", "API_KEY", False)
    keyed.type(request)  # Its shell is from before, and trusts what it was given then.
    keyed.shows("hello from api.example.test")
    assert last_authorization(internet) == f"Bearer {KEY}-2"


def test_a_key_comes_from_a_file_or_a_command(unstarted, shell, internet):
    home, daemon = unstarted.user_home, unstarted
    (home / "keys").mkdir()
    (home / "keys/api").write_bytes(b"\xef\xbb\xbf" + KEY.encode() + b"\r\n\r\n")
    (home / "keys/two").write_text("two words\n")
    (daemon.workspace / "key").write_text(KEY)

    def configure(source):
        daemon.configure(CONFIG.replace("[profiles", f"{source}\n[profiles"))

    configure('file = "~/keys/api"\nheaders = ["X-Key"]')
    sh = shell(*KEYED, "--mount", home / "keys")
    assert sh("cat ~/keys/api") == ""
    daemon.stop()
    configure('command = "cat ~/keys/api"')
    daemon.start()
    sh(f'{WITH_KEY} -H "x-key: $API_KEY" https://api.example.test/hello')
    headers = internet.seen("request")[-1]["headers"]
    assert headers["x-key"] == KEY and KEY not in headers["authorization"]

    daemon.stop()
    configure(f'command = "echo >> {daemon.base}/tries; exit 1"')
    daemon.start()
    request = f'{CURL} -H "x-key: $API_KEY" https://api.example.test/hello'
    assert "exited with 1" in sh(request) and "keys --supply" in sh(request)
    assert (daemon.base / "tries").read_text() == "\n"

    for source, cause in {
        'file = "~/absent"': "No such file",
        'file = "~/keys/two"': "one word",
        f'file = "{daemon.workspace}/key"': "move it out",
        f'command = ["sh", "-c", "echo {KEY}; echo {KEY} >&2; exit 3"]': "exited with 3",
    }.items():
        configure(source)
        daemon.admin().call("reload", {}, object)
        said = daemon.cli("run", *KEYED, "--", "true", status=1).stderr
        assert cause in said and KEY not in said
    configure("")
    daemon.admin().call("reload", {}, object)
    assert daemon.cli("run", *KEYED, "--", "printenv", "API_KEY", status=1).stdout == ""


def test_an_agent_is_told_when_its_key_cannot_work(unstarted, internet):
    unstarted.configure(
        'kinds.claude.command = ["env"]\n[profiles.off]\nnetwork = false\nhosts = []\n'
    )
    (program := unstarted.user_home / "bin/claude").parent.mkdir()
    program.write_text("#!/bin/sh\necho $ANTHROPIC_API_KEY\n")
    program.chmod(0o755)
    unstarted.env |= {"PATH": f"{program.parent}:{unstarted.env['PATH']}"}
    unstarted.env |= {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": "https://example.test"}
    done = unstarted.start().cli("run", "--host", "example.test", "--", "claude")
    assert "hidden-by-gatewayd" in done.stdout
    assert "keys.anthropic.hosts" in done.stderr and "allow run api.anthropic.com" in done.stderr
    assert unstarted.cli("run", "--profile", "off", "--", "claude").stdout == "\n"
    assert unstarted.cli("run", "--", "claude").stdout == f"{KEY}\n"


def test_a_key_stays_hidden_from_a_child_and_once_a_profile_lists_it(unstarted, shell):
    kinds = """
        kinds.first = {command = ["sleep", "600"], keys = ["api"]}
        kinds.second = {command = ["sleep", "600"], resume = ["{id}"], pass_env = ["API_KEY"]}
        keys.api = {variable = "API_KEY", hosts = ["api.example.test"]}
    """
    unstarted.env["API_KEY"] = KEY
    unstarted.configure(kinds)
    daemon = unstarted.start()

    def key_in(name):
        (pane,) = (a["pane_id"] for a in daemon.cli_json("agent", "list") if a["name"] == name)
        return shell(access=daemon.owner(), pane=pane)("echo $API_KEY")

    first = daemon.cli_json("agent", "start", "first", "--profile", "guarded")
    shell(access=daemon.owner(), pane=first["pane_id"])("gatewayd agent start second")
    assert key_in("second").endswith("hidden-by-gatewayd-")

    daemon.nebula().call("agent.start", name="old", kind="second", resume_session_id="1")
    assert key_in("old") == KEY
    daemon.cli("revoke", "old")
    daemon.configure(kinds + 'profiles.agent.keys = ["api"]')
    daemon.cli("reload")
    daemon.cli("agent", "resume", "old")
    assert key_in("old").endswith("hidden-by-gatewayd-")
