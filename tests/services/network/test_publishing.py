"""A dev server inside is reached from the host's 127.0.0.1."""

from tests.support.daemon import eventually

GUARDED = "--profile", "guarded"


def serve(sh, *places):
    servers = (f"python3 -m http.server -d /tmp -b {place} &" for place in places)
    sh.type(f"echo {sh.name} > /tmp/name; {' '.join(servers)}")


def test_two_grants_use_one_port_and_keep_it_across_a_restart(shell, internet):
    first, second = shell(*GUARDED, "--publish", "3000"), shell(*GUARDED, name="b")
    daemon = first.daemon
    assert internet.fetch("http://127.0.0.1:3000/name") == ""
    assert daemon.cli_json("publish", "b") == []
    serve(first, "127.0.0.1 3000")
    serve(second, "0.0.0.0 3000", "::1 4000")
    daemon.cli("allow", "b", "localhost:5432")
    ports = eventually(lambda: len(found := daemon.cli_json("publish", "b")) == 2 and found)
    assert ports[0]["port"] == 3000 != ports[0]["host_port"]
    assert ports[1] == {"port": 4000, "host_port": 4000}
    assert "leads out" in daemon.cli("publish", "b", "5432", status=1).stderr
    assert "from 1024" in daemon.cli("publish", "b", "80", status=1).stderr

    def names():
        host_ports = 3000, ports[0]["host_port"], 4000
        return [internet.fetch(f"http://127.0.0.1:{port}/name").strip() for port in host_ports]

    eventually(lambda: names() == ["a", "b", "b"])
    assert second("curl -s http://0.0.0.0:3000/name http://$HOSTNAME:3000/name") == "b\nb"
    daemon.cli("publish", "b", "5000")
    daemon.cli("allow", "b", "localhost:5000")  # Now each would lead to the other.
    assert internet.fetch("http://127.0.0.1:5000") == "" and not daemon.events(plane="net")
    assert internet.fetch("http://11.22.33.44:3000/name") == ""
    daemon.kill()
    daemon.start()
    assert names() == ["a", "b", "b"]
    assert daemon.cli_json("publish", "b", "3000") == ports[:1]

    daemon.cli("publish", "b", "4000", "--remove")
    assert "not published" in daemon.cli("publish", "b", "4000", "--remove", status=1).stderr
    daemon.cli("revoke", "a")
    assert names() == ["", "b", ""]
    said = daemon.cli("run", *GUARDED, "--publish", "3000", "--", "true").stderr
    assert "port 3000 of run is at http://127.0.0.1:3000" in said
