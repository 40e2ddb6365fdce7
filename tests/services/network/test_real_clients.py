"""pip, uv, npm, Git and Node's fetch: through a tunnel, and where the proxy puts in a key."""

import json
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.agents import commit_a_file
from tests.support.needs import TOOLS, need, need_tool

HOST = "packages.example.test"
CONFIG = f"""
[keys.unused]
variable = "TOKEN"
hosts = ["{HOST}"]
[profiles.intercepted]
keys = ["unused"]
"""
WITHOUT_PROXY = "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY"


def fill(www):
    (index := www / "simple/tiny").mkdir(parents=True)
    with zipfile.ZipFile(index / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr(
            "tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n"
        )
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    (index / "index.html").write_text(
        '<a href="tiny-1.0-py3-none-any.whl">tiny-1.0-py3-none-any.whl</a>'
    )

    manifest = {"name": "@scope/tiny", "version": "1.0.0"}
    (www / "@scope").mkdir()
    (www / "package.json").write_text(json.dumps(manifest))
    with tarfile.open(www / "tiny.tgz", "w:gz") as archive:
        archive.add(www / "package.json", "package/package.json")
    versions = {"1.0.0": manifest | {"dist": {"tarball": f"https://{HOST}/tiny.tgz"}}}
    listing = manifest | {"versions": versions, "dist-tags": {"latest": "1.0.0"}}
    (www / "@scope/tiny").write_text(json.dumps(listing))


@pytest.mark.parametrize(
    ("options", "start"),
    [
        (("--host", HOST), ":"),
        (("--host", HOST), WITHOUT_PROXY),
        (("--profile", "intercepted"), ":"),
    ],
    ids=["proxy", "transparent", "intercepted"],
)
def test_they_work(unstarted, shell, internet, options, start):
    node = TOOLS / "node/bin"
    need(npm := shutil.which("npm", path=f"{node}:{unstarted.env['PATH']}"), "npm")
    unstarted.env |= {"TOKEN": "unused", "PATH": f"{Path(npm).parent}:{unstarted.env['PATH']}"}
    unstarted.configure(CONFIG)
    fill(internet.folder / "www")
    commit_a_file(unstarted)
    unstarted.git("clone", "-q", "--bare", ".", internet.folder / "git/project")
    sh, index = shell(*options), f"-q --index-url https://{HOST}/simple tiny"
    pip = f"{sys.executable} -m pip install --isolated --disable-pip-version-check --cert $PIP_CERT"
    jobs = {
        "pip/tiny.py": f"{pip} --root-user-action ignore --target pip {index}",
        "uv/tiny.py": f"{need_tool('uv')} pip install -p {sys.executable} --target uv {index}",
        "node_modules/@scope/tiny": (
            f"npm install --silent --no-audit --no-update-notifier "
            f"--registry https://{HOST} @scope/tiny"
        ),
        "project/file": f"git clone -q https://{HOST}/git/project",
        "fetched": (
            f"node -e \"fetch('https://{HOST}/hello').then(r => r.text())"
            ".then(text => fs.writeFileSync('fetched', text))\""
        ),
    }
    for made, job in jobs.items():
        assert sh(f"cd /tmp; {start}; {job} && ls -d {made}") == made
    assert set(sh.fates(5)) == {(f"{HOST}:443", "ok")}
