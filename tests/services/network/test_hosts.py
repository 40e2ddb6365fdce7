"""What gets out of a filtered sandbox, and what does not."""

import json
import shlex
from functools import partial

from tests.support.daemon import eventually
from tests.support.internet import LINK_LOCAL, PRIVATE, PUBLIC

CURL = "curl -sS -m 60"
DIRECT = f"{CURL} --noproxy '*'"
PROXIED = f"{CURL} --noproxy ''"


def raw(payload, port=1023, host="127.0.0.1"):
    """A script that sends bytes, and prints the first line of the answer."""
    program = (
        f"import socket; s = socket.create_connection(({host!r}, {port})); s.sendall({payload});"
        "print(s.makefile('rb').readline())"
    )
    return f"python3 -c {shlex.quote(program)}"


def test_a_listed_host_is_reached_with_or_without_the_proxy_variables(shell, internet):
    sh = shell("--host", "example.test", "--host", "*.example.test")
    for curl in (CURL, DIRECT):
        for url in (
            "https://example.test",
            "http://www.example.test",
            "https://in-hosts.example.test",
        ):
            assert sh(f"{curl} {url}/hello") == f"hello from {url.partition('//')[2]}"
    events = sh.connections(6)
    assert {(e["method"], e["outcome"]) for e in events} == {("network/connect", "ok")}
    assert {e["target"] for e in events} == {
        "example.test:443",
        "www.example.test:80",
        "in-hosts.example.test:443",
    }
    assert len(events) == 6 and len(internet.seen("lookup")) == 4

    (internet.folder / "www").mkdir()
    (internet.folder / "www/large").write_bytes(bytes(range(256)) * 20_000)
    both_ways = (
        f"{CURL} https://example.test/large | {CURL} --data-binary @- http://example.test/count"
    )
    assert sh(both_ways) == "5120000"
    down, up = sorted(sh.connections(8)[6:], key=lambda event: event["bytes_sent"])
    assert (
        5_120_000 < down["bytes_received"] < 5_200_000 and 5_120_000 < up["bytes_sent"] < 5_121_000
    )
    assert "sent 5120" in sh.daemon.cli("logs", "--plane", "net").stdout


def test_nothing_else_gets_out(shell, internet):
    sh = shell("--host", "www.example.test")
    command = "gatewayd allow a secret.other.test"
    assert "403" in sh(f"{CURL} https://secret.other.test/hello")
    assert command in sh(f"{CURL} -v https://secret.other.test/hello")
    assert command in sh(f"{CURL} http://secret.other.test/hello")
    assert command in sh(f"{DIRECT} http://secret.other.test/hello")
    assert command + ":22" in sh("head -1 < /dev/tcp/secret.other.test/22")
    assert "alert" in sh(f"{DIRECT} https://secret.other.test/hello")
    assert "allow a www.example.test:5432" in sh(f"{CURL} http://www.example.test:5432")
    assert "Couldn't connect" in sh(f"{DIRECT} http://{PUBLIC}/hello").replace(
        "Could not", "Couldn't"
    )
    assert f"allow a {PUBLIC}" in sh(f"{CURL} http://{PUBLIC}/hello")
    assert "refused" in sh(": < /dev/tcp/127.0.0.1/5432")
    assert "allow a localhost:80" in sh(f"{CURL} http://localhost/hello")
    assert "allow a 127.0.0.1:5432" in sh(f"{PROXIED} http://127.0.0.1:5432")
    assert "neither a host" in sh(raw(r"b'CONNECT 0x7f.1:80 HTTP/1.1\r\nHost: x\r\n\r\n'"))
    assert internet.seen("lookup") == internet.seen("request") == []
    denied = [e for e in sh.connections(11) if e["outcome"] == "denied"]
    assert {(e["reason"], e["rule"]["name"]) for e in denied} == {("out_of_scope", "hosts")}
    assert len(denied) == 10 and not any("bytes_sent" in event for event in denied)


def test_the_name_inside_must_be_the_one_that_was_checked(shell, internet):
    sh = shell("--host", "www.example.test")
    for curl in (CURL, DIRECT):
        for name in ("www.other.test", PUBLIC):  # An address is sent as no name.
            fronted = f"{curl} -k --connect-to ::www.example.test: https://{name}/hello"
            assert "alert" in sh(fronted)
    assert sh.fates(4) == [("www.example.test:443", "wrong_server_name")] * 4
    assert "cannot go over" in sh(
        f"{DIRECT} -H 'Host: www.other.test' http://www.example.test/hello"
    )
    warning_first = raw(r"b'\x15\x03\x01\x00\x02\x01\x00'", 443, "www.example.test")
    assert sh(warning_first) == r"b'\x15\x03\x03\x00\x02\x021'"
    assert internet.seen("hello") == internet.seen("request") == []
    # To a proxy, the URL counts.
    said = sh(f"{CURL} -H 'Host: www.other.test' http://www.example.test/hello")
    assert said == "hello from www.example.test"


def test_a_rule_reaches_only_the_addresses_of_its_kind(shell):
    exact = ("private.other.test", "loopback.other.test", "link.other.test", "missing.other.test")
    rules = ("*.example.test", *exact, "localhost:5432", f"{PRIVATE}:22", "db.other.test:5432")
    sh = shell(*(f"--host={rule}" for rule in rules))
    assert sh(f"{CURL} http://private.other.test/hello") == "hello from private.other.test"
    assert "allow a private.example.test" in sh(f"{CURL} http://private.example.test/hello")
    for domain in ("example.test", "other.test"):
        assert "allow a localhost:80" in sh(f"{CURL} http://loopback.{domain}/hello")
        assert f"allow a {LINK_LOCAL}" in sh(f"{CURL} http://link.{domain}/hello")
    assert "502" in sh(f"{CURL} https://missing.other.test")
    assert sh("head -1 < /dev/tcp/localhost/5432") == "greetings from 127.0.0.1"
    assert sh("head -1 < /dev/tcp/db.other.test/5432") == f"greetings from {PUBLIC}"
    assert sh(f"head -1 < /dev/tcp/{PRIVATE}/22") == f"greetings from {PRIVATE}"
    half_closed = (
        "import socket; s = socket.create_connection(('localhost', 5432)); s.send(b'bye');"
        "s.shutdown(1); print(s.makefile().read().split()[-1])"
    )
    assert sh(f'python3 -c "{half_closed}"') == "bye"
    reasons = {reason for _, reason in sh.fates(11)}
    assert reasons == {"ok", "private_address", "local_address", "unknown_host"}


def test_each_request_to_a_proxy_is_checked_though_they_share_a_connection(shell, internet):
    sh = shell("--host", "*.example.test")
    hosts = "a.example.test", "a.example.test", "b.example.test", "a.other.test"
    said = sh(f"{CURL} -w '%{{num_connects}}\\n' " + " ".join(f"http://{h}/hello" for h in hosts))
    assert said.splitlines()[1::2] == ["1", "0", "0", "0"] and "allow a a.other.test" in said
    assert len({request["client_port"] for request in internet.seen("request")}) == 2
    assert sh.fates(3) == [
        ("a.example.test:80", "ok"),
        ("a.other.test:80", "out_of_scope"),
        ("b.example.test:80", "ok"),
    ]
    sh(f"{CURL} --path-as-is -U me:pw --http2 'http://a.example.test/@scope%2Fname/../x?a=%20'")
    last = internet.seen("request")[-1]
    assert last["path"] == "/@scope%2Fname/../x?a=%20"
    assert not {"proxy-authorization", "proxy-connection", "upgrade"} & last["headers"].keys()
    upgrade = r"GET /socket HTTP/1.1\r\nHost: a.example.test\r\nUpgrade: websocket\r\n\r\n"
    talk = f"exec 3<>/dev/tcp/a.example.test/80; printf '{upgrade}quiet\\n' >&3; tail -1 <&3"
    assert sh(talk) == "QUIET"


def test_bad_and_slow_clients_cost_only_their_own_connections(shell):
    sh, other = shell("--host", "example.test"), shell("--host", "example.test", name="b")
    assert "400" in sh(raw(r"b'\x00\x01 nonsense\r\n\r\n'"))
    assert "400" in sh(raw(r"b'GET /hello HTTP/1.1\r\nHost: example.test\r\n\r\n'"))
    assert "431" in sh(raw(r"b'GET http://example.test/ HTTP/1.1\r\nA: ' + b'a' * 70000"))
    assert "502" in shell("--host", "example.test:22", name="c")(
        f"{CURL} -i http://example.test:22"
    )
    assert "431" in sh(raw(r"b'GET http://example.test/ HTTP/1.0\n' + b'a:\n' * 400 + b'\n'"))
    crowd = (
        "import socket, time; held = [socket.create_connection(('127.0.0.1', 1023)) "
        "for _ in range(513)]; print(held[-1].recv(200)); time.sleep(25)"
    )
    sh.type(f'python3 -c "{crowd}"')
    assert "at most 512 connections" in sh.shows("503")
    assert other(f"{CURL} https://example.test/hello") == "hello from example.test"
    sh.nebula.call("pane.send_key", pane_id=sh.pane, key="c", modifiers={"control": True})
    eventually(lambda: sh(f"{CURL} https://example.test/hello") == "hello from example.test")


def test_revoke_and_expiry_cut_open_connections(shell):
    first = shell("--host", "example.test")
    first.type("curl -sN https://example.test/stream")
    first.shows("first")
    assert first.daemon.cli_json("revoke", "a")["ended"]["connections"] == 1
    (event,) = first.daemon.events(plane="net")
    assert (event["outcome"], event["reason"]) == ("cancelled", "grant_revoked")
    assert event["bytes_received"] > 0

    words = "run", "--host", "example.test", "--ttl", "4s", "--", "curl", "-sN"
    first.daemon.cli(*words, "https://example.test/stream", status=None)
    assert [e["reason"] for e in first.daemon.events(plane="net", grant="run")] == ["grant_expired"]
    eventually(lambda: not list((first.daemon.home / "state/networks").iterdir()))


def test_panes_share_the_namespace_which_outlasts_the_daemon(shell, internet):
    sh = shell("--host", "example.test", "--host", "db.other.test:5432")
    namespace, address = (
        sh("readlink /proc/self/ns/net"),
        sh("getent hosts example.test").split()[0],
    )
    assert shell("--host", "example.test", name="b")("readlink /proc/self/ns/net") != namespace
    for number, end in enumerate((sh.daemon.stop, sh.daemon.kill)):
        end()
        sh.daemon.start()
        assert sh("readlink /proc/self/ns/net") == namespace
        assert sh("head -1 < /dev/tcp/db.other.test/5432") == f"greetings from {PUBLIC}"
        remembered = f"--resolve example.test:443:{address}"
        sh.type(f"echo {number}$({DIRECT} {remembered} https://example.test/hello)")
        sh.shows(f"{number}hello from example.test")
    assert "Permission denied" in sh("python3 -m http.server 1022")


def test_the_users_own_proxy_is_honoured(unstarted, shell, internet):
    proxy = "http://me:p%40ss@127.0.0.1:3128"
    unstarted.env |= {"https_proxy": proxy, "HTTP_PROXY": proxy, "no_proxy": "x.test, .other.test"}
    sh = shell("--host", "*.example.test", "--host", "www.other.test")
    assert "p%40ss" not in sh("env")
    for curl in (CURL, DIRECT):
        assert sh(f"{curl} https://missing.example.test/hello") == "hello from missing.example.test"
        assert sh(f"{curl} http://www.example.test/hello") == "hello from www.example.test"
    assert sh(f"{CURL} https://www.other.test/hello") == "hello from www.other.test"
    assert "allow a localhost:80" in sh(f"{CURL} http://loopback.example.test/hello")
    assert [(row["method"], row["target"]) for row in internet.seen("proxied")] == [
        ("CONNECT", "missing.example.test:443"),
        ("GET", "http://www.example.test/hello"),
    ] * 2
    sh(f"{DIRECT} -H 'Host: www.example.test:8080' http://www.example.test/hello")
    assert internet.seen("proxied")[-1]["target"] == "http://www.example.test/hello"
    assert "p%40ss" not in next((unstarted.home / "state/networks").glob("*/*.json")).read_text()

    run = "run", "--host", "example.test", "--", "curl", "-s", "https://example.test"
    for value, cause in ("127.0.0.1:3128", "answered 407"), ("socks5://h:1", "knows no other"):
        env = unstarted.env | {"https_proxy": value}
        assert cause in unstarted.cli(*run, env=env, status=56).stderr


def test_where_the_filter_is_on_and_what_says_so(unstarted, internet):
    other = unstarted.make_repository(unstarted.base / "other")
    unstarted.configure(
        "[profiles.off]\nnetwork = false\n"
        f'[workspaces."{other}"]\nhosts = ["Example.Test."]\nask = false\n'
    )
    daemon, curl = unstarted.start(), ("--", "curl", "-sS", "https://www.other.test/hello")
    assert daemon.cli("run", *curl).stdout == "hello from www.other.test\n"
    assert daemon.events(plane="net") == []
    refused = daemon.cli("run", *curl, cwd=other, status=56).stderr
    assert "the user runs: gatewayd allow run www.other.test" in refused
    planned = json.loads(daemon.cli("run", "--dry-run", "--json", cwd=other).stdout)
    assert (planned["network"], planned["hosts"]) == (True, ["example.test"])
    assert daemon.cli("run", "--profile", "trusted", *curl, cwd=other).stdout

    for words, cause in {
        ("--profile", "trusted", "--host", "a.test"): "has no sandbox",
        ("--profile", "off", "--host", "a.test"): "has no network",
        ("--publish", "3000"): "need no publishing",
        ("--host", "https://a.test"): "is not HOST or HOST:PORT",
    }.items():
        assert cause in daemon.cli("grant", "a", *words, status=1).stderr
    daemon.grant("open"), daemon.grant("closed", profile="off")
    assert "the host's network" in daemon.cli("deny", "open", "a.test", status=1).stderr
    assert "the host's network" in daemon.cli("why", "open", "connect", "a.test:1").stdout
    assert "no network" in daemon.cli("why", "closed", "connect", "a.test:1", status=1).stdout
    assert daemon.doctor(status=None)["network filter"]["result"] == "ok"


def test_a_namespace_that_cannot_be_made_refuses_the_launch(unstarted):
    limit = "/proc/sys/user/max_net_namespaces"
    unstarted.prefix = ["unshare", "-Ur", "sh", "-c", f'echo 0 > {limit}; exec "$@"', "sh"]
    daemon = unstarted.start()
    said = daemon.cli("run", "--host", "a.test", "--", "touch", "ran", status=1).stderr
    assert "user.max_net_namespaces = " in said and not (daemon.workspace / "ran").exists()
    assert "user.max_net_namespaces" in json.dumps(daemon.doctor(status=1)["network filter"])


def test_the_users_own_authority_is_trusted_after_a_restart(shell, internet):
    sh, url = shell("--host", "www.example.test"), "www.example.test/hello"
    sh.daemon.stop()
    sh.daemon.start()
    by_the_daemon = f"{CURL} --request-target https://{url} http://{url}"
    assert sh(by_the_daemon) == "hello from www.example.test"


def test_a_model_on_a_port_that_is_not_allowed_is_named_at_the_launch(unstarted, internet):
    unstarted.configure('[profiles.agent.env]\nOPENAI_BASE_URL = "http://127.0.0.1:8400/v1"\n')
    run = partial(unstarted.start().cli, "run", "--name", "a", "--host")
    assert "gatewayd allow a localhost:8400" in run("x.test", "true").stderr
    assert "8400" not in run("localhost:8400", "true").stderr
