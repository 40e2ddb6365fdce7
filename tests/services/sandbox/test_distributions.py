"""Other distributions' layouts and restrictions, imitated in a private mount namespace."""

import json
import os
import re
import shutil
import subprocess
from glob import glob
from pathlib import Path

import pytest

from gateway.system.sandbox_remedies import APPARMOR_PROFILE
from tests.support.needs import need, need_program

PROFILE = Path(__file__).parents[3] / "conf" / "gatewayd-bwrap.apparmor"


class System:
    """This machine with other /etc, /var, /run and /usr/local folders, which a test fills."""

    def __init__(self, daemon):
        self.daemon, self.root = daemon, daemon.base / "system"
        self.options = []
        for folder in ("var", "run"):
            (self.root / folder).mkdir(parents=True)
        subprocess.run(["cp", "-a", "/etc", self.root], stderr=subprocess.DEVNULL)

    def put(self, path, *, text=None, link=None):
        place = self.root / path.lstrip("/")
        place.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["rm", "-rf", place], check=True)
        place.symlink_to(link) if link else place.write_text(text)
        return place

    def run(self, script):
        binds = [
            w for name in ("etc", "var", "run") for w in ("--bind", self.root / name, f"/{name}")
        ]
        argv = ["bwrap", "--unshare-user", "--dev-bind", "/", "/", *binds, *self.options]
        argv += ["/bin/sh", "-c", f"{script}; gatewayd stop >/dev/null"]
        env, cwd = self.daemon.env, self.daemon.workspace
        return subprocess.run(argv, env=env, cwd=cwd, capture_output=True, text=True, timeout=90)

    def same_inside(self, command):
        done = self.run(f"{command}; echo =====; gatewayd run -- {command}")
        outside, inside = done.stdout.split("=====\n")
        assert inside == outside, done.stderr
        return inside

    def doctor(self):
        checks = json.loads(self.run("gatewayd doctor --json").stdout)["checks"]
        return next(found for found in checks if found["check"] == "sandbox")

    def replace_in_usr(self, folder, **changes):
        """Each change is a symlink's target, or None to leave that entry out."""
        self.options += ["--tmpfs", folder]
        for entry in os.scandir(folder):
            if entry.name not in changes:
                how = (
                    ("--symlink", os.readlink(entry))
                    if entry.is_symlink()
                    else ("--bind", entry.path)
                )
                self.options += [*how, entry.path]
        for name, target in changes.items():
            self.options += ["--symlink", target, f"{folder}/{name}"] if target else []


@pytest.fixture
def system(unstarted):
    return System(unstarted)


@pytest.mark.parametrize(
    ("links", "file"),
    [
        (
            {"/etc/resolv.conf": "../run/systemd/resolve/stub-resolv.conf"},
            "/run/systemd/resolve/stub-resolv.conf",
        ),
        (
            {"/etc/resolv.conf": "/var/run/netconfig/resolv.conf", "/var/run": "../run"},
            "/run/netconfig/resolv.conf",
        ),
        (
            {
                "/etc/resolv.conf": "resolvconf/run/resolv.conf",
                "/etc/resolvconf/run": "/run/resolvconf",
            },
            "/run/resolvconf/resolv.conf",
        ),
    ],
)
def test_the_resolver_is_found_through_any_links(system, links, file):
    system.put(file, text="nameserver 127.0.0.53\n")
    for path, target in links.items():
        system.put(path, link=target)
    assert system.same_inside("cat /etc/resolv.conf") == "nameserver 127.0.0.53\n"


def test_the_certificates_of_opensuse(system):
    system.put("/var/lib/ca-certificates/pem/Root.pem", text="a root\n")
    system.put("/var/lib/ca-certificates/ca-bundle.pem", text="all roots\n")
    system.put("/etc/ssl/certs", link="../../var/lib/ca-certificates/pem")
    system.put("/etc/ssl/ca-bundle.pem", link="../../var/lib/ca-certificates/ca-bundle.pem")
    system.put("/var/lib/other", text="")
    assert (
        system.same_inside("cat /etc/ssl/certs/Root.pem /etc/ssl/ca-bundle.pem")
        == "a root\nall roots\n"
    )
    assert system.run("gatewayd run -- ls /var/lib").stdout == "ca-certificates\n"
    assert system.doctor()["result"] == "ok"


def test_doctor_fails_for_certificates_that_no_sandbox_sees(system):
    system.put("/var/company/Root.pem", text="a root\n")
    system.put("/etc/ssl/certs/000.pem", link="/var/company/Root.pem")
    assert "add /var/company to `sandbox.toolchains`" in system.doctor()["fix"]
    system.daemon.configure('sandbox.toolchains = ["/var/company"]')
    assert system.doctor()["result"] == "ok"
    assert system.same_inside("cat /etc/ssl/certs/000.pem") == "a root\n"


def test_an_account_that_is_not_in_etc_passwd(system):
    need(
        glob("/usr/lib*/**/libnss_systemd.so.2") or glob("/usr/lib*/libnss_systemd.so.2"),
        "nss-systemd",
    )
    system.put("/etc/nsswitch.conf", text="passwd: files systemd\ngroup: files systemd\n")
    for kind, record in (
        ("user", {"userName": "remote", "uid": 4242, "gid": 4242}),
        ("group", {"groupName": "remote", "gid": 4242}),
    ):
        system.put(f"/run/userdb/remote.{kind}", text=json.dumps(record))
        system.put(f"/run/userdb/4242.{kind}", link=f"remote.{kind}")
    system.options += ["--uid", "4242", "--gid", "4242"]
    assert system.same_inside("sh -c 'id -un; id -gn; id -u root'") == "remote\nremote\n0\n"


def test_usr_local_of_silverblue(system):
    system.put("/var/usrlocal/bin/hello", text="#!/bin/sh\necho hello\n").chmod(0o755)
    system.replace_in_usr("/usr", local="../var/usrlocal")
    assert system.same_inside("hello") == "hello\n"


def test_nixos_has_no_usr_bin_true(system):
    system.options += ["--ro-bind", "/dev/null", shutil.which("true", path=os.defpath)]
    assert system.run("gatewayd run -- echo hi").stdout == "hi\n"


def test_ubuntu_gets_the_commands_that_install_the_shipped_profile(system):
    """With this folder covered, bubblewrap really fails."""
    setting = system.put("/sys/apparmor_restrict_unprivileged_userns", text="1\n")
    system.options += ["--bind", setting.parent, "/proc/sys/kernel"]
    system.options += ["--ro-bind", "/proc/sys/kernel/random", "/proc/sys/kernel/random"]
    found = system.doctor()
    assert found["result"] == "failed" and "apparmor_restrict_unprivileged_userns" in found["fix"]
    write, load = re.findall(r"(?m)^  (.*)", found["fix"])
    printed = subprocess.check_output(write.partition(" | sudo")[0], shell=True, text=True)
    assert printed == APPARMOR_PROFILE.format(program=os.path.realpath(shutil.which("bwrap")))
    assert load == f"sudo apparmor_parser -r {write.split()[-1]}"
    assert PROFILE.read_text().endswith(APPARMOR_PROFILE.format(program="/usr/bin/bwrap"))
    assert load in system.run("gatewayd run -- true").stderr


def test_user_namespaces_that_are_turned_off(unstarted):
    script = "echo 0 >/proc/sys/user/max_user_namespaces; gatewayd doctor"
    argv = [need_program("unshare"), "--map-root-user", "sh", "-c", script]
    done = subprocess.run(argv, env=unstarted.env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "echo 'user.max_user_namespaces = 28633' | sudo tee" in done.stdout
    assert "AppArmor" not in done.stdout


def test_a_bubblewrap_that_is_too_old(unstarted):
    """The script says what 0.6.1 does, which Ubuntu 22.04 has."""
    (old := unstarted.user_home / "bwrap").write_text(
        "#!/bin/sh\necho 'bwrap: Unknown option --disable-userns' >&2; exit 1\n"
    )
    old.chmod(0o755)
    unstarted.env["PATH"] = f"{old.parent}:{unstarted.env['PATH']}"
    assert "meson install" in unstarted.doctor(1)["sandbox"]["fix"]
