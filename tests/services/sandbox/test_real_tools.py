"""The real pnpm, uv and mise, against a registry on loopback."""

import base64
import hashlib
import io
import json
import os
import subprocess
import zipfile
from pathlib import Path

import pytest

from tests.support.needs import need_tool
from tests.support.toolchains import link, program, put, serving, tarball


@pytest.fixture
def registry():
    with serving() as server:
        yield server


def install(daemon, name):
    """As an installer does, with a symlink in `~/.local/bin`."""
    link(daemon.user_home / ".local/bin" / name, need_tool(name))
    daemon.env["PATH"] = f"{daemon.user_home}/.local/bin:{daemon.env['PATH']}"


def outside(daemon, script):
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=daemon.workspace,
        env=daemon.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def publish_to_npm(registry, name):
    about = {"name": name, "version": "1.0.0", "bin": {name: "index.js"}}
    code = f"#!/usr/bin/env node\nconsole.log('{name} ran')\n"
    packed = tarball(
        {"package/package.json": json.dumps(about).encode(), "package/index.js": code.encode()}
    )
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(packed).digest()).decode()
    path = f"/{name}/-/{name}-1.0.0.tgz"
    version = about | {"dist": {"tarball": registry.url + path, "integrity": integrity}}
    listing = {
        "name": name,
        "dist-tags": {"latest": "1.0.0"},
        "versions": {"1.0.0": version},
        "time": {"1.0.0": "2020-01-01T00:00:00Z"},
    }
    registry.files |= {path: packed, f"/{name}": json.dumps(listing).encode()}


@pytest.mark.parametrize("store", [".local/share/pnpm/store", "elsewhere/store"])
def test_pnpm_works_on_both_sides_of_one_project(unstarted, shell, registry, store):
    home, is_usual = unstarted.user_home, store.startswith(".local")
    install(unstarted, "pnpm")
    for name in ("first", "second", "third", "everywhere"):
        publish_to_npm(registry, name)
    settings = f"registry={registry.url}/\n{registry.url[5:]}/:_authToken=users-token\n"
    put(home / ".npmrc", settings + "update-notifier=false\nfetch-retries=0\n")
    moved = "" if is_usual else f"storeDir: {home / store}\n"
    put(home / ".config/pnpm/config.yaml", f"updateNotifier: false\n{moved}")
    put(home / ".config/pnpm/rc", moved.replace("storeDir: ", "store-dir="))
    unstarted.env["PNPM_HOME"] = programs = f"{home}/.local/share/pnpm"
    unstarted.env["PATH"] += f":{programs}:{programs}/bin"
    put(unstarted.workspace / "package.json", '{"name": "shop"}')
    outside(unstarted, "pnpm add first; pnpm add --global everywhere")
    assert {token for _, token in registry.requests} == {"Bearer users-token"}
    before = files_in(home)
    registry.requests.clear()
    unstarted.start()

    done = shell("pnpm add second >&2 && node node_modules/first && node node_modules/second")
    assert done.stdout == "first ran\nsecond ran\n"
    assert shell("everywhere").stdout == "everywhere ran\n"
    assert {token for _, token in registry.requests} == {None}
    assert files_in(home) == before
    assert not list(unstarted.workspace.rglob(".pnpm-store"))
    if is_usual:
        offline = "mkdir /tmp/p; cd /tmp/p; echo {} >package.json; pnpm add --offline second"
        shell(offline, "--name", "equal")
        assert shell(offline, "--write", "src/**", status=None).returncode != 0
    ran = outside(unstarted, "pnpm add third >&2; node node_modules/second")
    assert ran == "second ran\n"


def publish_to_pypi(registry, name):
    packed, info = io.BytesIO(), f"{name}-1.0.dist-info"
    with zipfile.ZipFile(packed, "w") as wheel:
        wheel.writestr(f"{name}.py", f"print('{name} ran')")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    file = f"{name}-1.0-py3-none-any.whl"
    registry.files[f"/{file}"] = packed.getvalue()
    registry.files[f"/simple/{name}/"] = f'<a href="/{file}">{file}</a>'.encode()


def publish_pythons(registry, patches):
    """The system's Python, as several releases for `uv python install`. Returns its version."""
    ask = "import sys; print(sys.version_info[1])"
    minor = int(subprocess.check_output(["/usr/bin/python3", "-c", ask]))
    header = b"# system configuration generated and used by the sysconfig module\n"
    packed = tarball(
        {
            f"python/bin/python3.{minor}": Path("/usr/bin/python3").read_bytes(),
            f"python/lib/python3.{minor}/_sysconfigdata__linux.py": header
            + b"build_time_vars = {}\n",
        }
    )
    downloads = {
        f"cpython-3.{minor}.{patch}-linux-{os.uname().machine}-gnu": {
            "name": "cpython",
            "arch": {"family": os.uname().machine, "variant": None},
            "os": "linux",
            "libc": "gnu",
            "major": 3,
            "minor": minor,
            "patch": patch,
            "prerelease": "",
            "url": f"{registry.url}/python.tar.gz",
            "sha256": hashlib.sha256(packed).hexdigest(),
            "variant": None,
        }
        for patch in patches
    }
    registry.files |= {"/python.tar.gz": packed, "/pythons": json.dumps(downloads).encode()}
    return f"3.{minor}"


def test_uv_uses_the_users_pythons_and_installs_beside_them(unstarted, shell, registry):
    home = unstarted.user_home
    install(unstarted, "uv")
    publish_to_pypi(registry, "shoplib")
    version = publish_pythons(registry, (90, 91))
    index = registry.url.replace("//", "//me:users-token@") + "/simple"
    settings = f'python-downloads-json-url = "{registry.url}/pythons"\n'
    put(home / ".config/uv/uv.toml", f'{settings}[[index]]\nurl = "{index}"\ndefault = true\n')
    outside(unstarted, f"uv python install {version}.90; uv venv --managed-python")
    before = files_in(home)
    registry.requests.clear()
    unstarted.start()

    done = shell("uv pip install shoplib && .venv/bin/python -m shoplib")
    assert done.stdout == "shoplib ran\n"
    assert outside(unstarted, ".venv/bin/python -B -m shoplib") == "shoplib ran\n"
    assert {token for _, token in registry.requests} == {None}
    shell(f"uv python install {version}.91")
    listed = "ls $(uv python dir)/*/bin/python3.*"
    assert all(f"{version}.{n}-" in shell(listed, "--name", "equal").stdout for n in (90, 91))
    assert f"{version}.91-" not in shell(listed, "--write", "src/**").stdout
    shell(f"touch $(uv python dir)/cpython-{version}.90-*/bin/python{version}", status=1)
    assert files_in(home) == before
    outside(unstarted, f"uv python uninstall {version}.90")
    assert f"{version}.90-" not in shell("ls $(uv python dir)").stdout


@pytest.mark.parametrize("folders", ["usual", "moved"])
def test_mise_picks_the_same_versions_and_installs_more(unstarted, shell, registry, folders):
    home, workspace = unstarted.user_home, unstarted.workspace
    install(unstarted, "mise")
    config, data = home / ".config", home / ".local/share"
    if folders == "moved":
        config, data = home / "c", home / "d"
        unstarted.env |= {"XDG_CONFIG_HOME": str(config), "XDG_DATA_HOME": str(data)}
        unstarted.env["XDG_STATE_HOME"] = str(home / "s")
    for version in ("98.0.0", "99.0.0"):
        program(data / f"mise/installs/node/{version}/bin/node", f'echo {version} "$A$NPM_TOKEN"')
    quiet = "[settings]\ndisable_update_warning = true\nuse_versions_host = false\n"
    chosen = '[tools]\nnode = "99"\n[env]\nNPM_TOKEN = "users-token"\n'
    link(config / "mise/config.toml", put(home / "dotfiles/mise.toml", quiet + chosen))
    unstarted.env |= {"PATH": f"{data}/mise/shims:{unstarted.env['PATH']}", "MISE_OFFLINE": "1"}
    link(data / "mise/installs/node/99", "./99.0.0")
    assert outside(unstarted, "mise reshim; node") == "99.0.0 users-token\n"
    unstarted.start()

    done = shell("node")
    assert (done.stdout, done.stderr) == ("99.0.0 \n", "")
    unstarted.env["MISE_ENV"] = "dev"
    for name in (".config/mise.toml", ".mise/config.toml", "mise/config.toml", "mise.dev.toml"):
        above = put(workspace.parent / name, '[tools]\nnode = "98.0.0"\n')
        assert shell("node").stdout == "98.0.0 \n"
        above.unlink()
    put(workspace / "mise.toml", '[tools]\nnode = "98.0.0"\n[env]\nA = "{{ 1 + 1 }}"\n')
    assert "trust" in shell("node", status=1).stderr
    outside(unstarted, "mise trust")
    assert shell("node").stdout == "98.0.0 2\n"

    before = files_in(home)
    registry.files["/hello.tar.gz"] = tarball({"bin/hello": b"#!/bin/sh\necho hello ran\n"})
    tool = f'"http:hello" = {{ version = "1", url = "{registry.url}/hello.tar.gz" }}'
    put(workspace / "mise.toml", f'[tools]\nnode = "98.0.0"\n{tool}\n')
    shell("MISE_OFFLINE=0 mise install http:hello")
    assert shell("hello; node", "--name", "equal").stdout == "hello ran\n98.0.0 \n"
    assert files_in(home) == before
