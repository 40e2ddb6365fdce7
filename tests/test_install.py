"""The wheel, installed away from the checkout, does real work on all three sockets."""

import json
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.daemon import eventually
from tests.support.needs import need

CHECKOUT = Path(__file__).parent.parent


def run(*command, cwd):
    return subprocess.check_output(command, cwd=cwd, text=True, timeout=90).strip()


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Makes the wheel's command the one that the daemon fixtures run."""
    need(find_spec("hatchling"), "the build backend, which scripts/setup installs")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=CHECKOUT)
    [wheel] = tmp_path.glob("gatewayd-*.whl")
    prefix = tmp_path / "venv"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin" / "python"
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-index", "--no-deps", wheel, cwd=tmp_path)
    # This lends the dependencies but not the editable checkout: .pth files do not nest.
    [packages] = prefix.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    origin = run(python, "-c", "import gateway; print(gateway.__file__)", cwd=tmp_path)
    assert Path(origin).is_relative_to(packages)
    monkeypatch.setattr("tests.support.daemon.GATEWAYD", str(prefix / "bin" / "gatewayd"))


def test_one_grant_works_on_three_sockets_and_the_log_shows_it(installed, unstarted):
    daemon = unstarted.start(strict=False)
    grant = daemon.cli_json("grant", "builder", "--profile", "trusted")

    daemon.pi(grant).call("write", path="notes/plan.txt", content="marzipan lighthouse\n")

    nebula = daemon.nebula(grant)
    pane = nebula.new_pane()
    nebula.call("pane.prompt", pane_id=pane, text="cat notes/plan.txt")
    eventually(lambda: "marzipan lighthouse" in nebula.screen(pane))

    ee = daemon.ee(grant)
    stored = ee.call("write", content="Releases are signed with the quokka key")
    assert [hit["id"] for hit in ee.search("quokka")["results"]] == [stored["id"]]

    daemon.stop()
    log = daemon.cli("logs", "--json").stdout
    events = [json.loads(line) for line in log.splitlines()]
    assert {(e.get("plane"), e.get("method")) for e in events if e.get("grant") == "builder"} >= {
        ("pi", "fs.write"),
        ("nebula", "pane.prompt"),
        ("nebula", "pane.read"),
        ("ee", "ee.daemon.write"),
        ("ee", "ee.daemon.search"),
    }
    secrets = grant["pi"]["binding"]["capabilityHandle"], grant["nebula"]["token"]
    for private in (*secrets, "marzipan", "quokka", "cat notes"):
        assert private not in log
