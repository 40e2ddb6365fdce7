"""Why bubblewrap does not start on this machine, and the commands that mend it."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

APPARMOR_PROFILE = """\
abi <abi/4.0>,
include <tunables/global>
profile gatewayd-bwrap {program} flags=(unconfined) {{
  userns,
}}
"""
_PROFILE_FILE = "/etc/apparmor.d/gatewayd-bwrap"
_BUILD_BUBBLEWRAP = (
    "sudo apt-get install gcc git libcap-dev meson pkg-config",
    "git clone --branch v0.11.0 https://github.com/containers/bubblewrap",
    "meson setup bubblewrap/build bubblewrap && sudo meson install -C bubblewrap/build",
)


def remedy_for(said: str, bwrap: str) -> str:
    """Advice for a sandbox that fails. `said` is what bubblewrap, or the command in it, printed."""
    if "bwrap: Unknown option" in said:
        cause = "This bubblewrap is older than 0.10. If your distribution has no newer one"
        return _advice(cause, *_BUILD_BUBBLEWRAP)
    if "default-signal" in said:
        return "Install GNU coreutils 8.31 or later, whose `env` has --default-signal."
    if _sysctl("user.max_user_namespaces") == "0":
        return _set_sysctl("user.max_user_namespaces", 28633)
    if _sysctl("user.max_net_namespaces") == "0":
        return _set_sysctl("user.max_net_namespaces", 28633, "Network")
    if said.startswith("nsenter: "):
        return (
            "Install util-linux. If AppArmor or SELinux confines its nsenter, let that call setns."
        )
    if _sysctl("kernel.unprivileged_userns_clone") == "0":
        return _set_sysctl("kernel.unprivileged_userns_clone", 1)
    if _sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1":
        profile = APPARMOR_PROFILE.format(program=os.path.realpath(bwrap))
        return _advice(
            "AppArmor keeps user namespaces from programs that have no profile "
            "(kernel.apparmor_restrict_unprivileged_userns is 1). To give bubblewrap one",
            f"printf '%s\\n' {shlex.join(profile.splitlines())} | sudo tee {_PROFILE_FILE}",
            f"sudo apparmor_parser -r {_PROFILE_FILE}",
        )
    if re.search("mount (proc|.*/proc)", said):
        return (
            "Parts of /proc are covered, as in a container. With Docker, add: "
            "--security-opt systempaths=unconfined --security-opt seccomp=unconfined"
        )
    if re.search(r"(?m)^Seccomp:\s+2", Path("/proc/self/status").read_text()):
        return (
            "A seccomp filter may forbid user namespaces here, as in a container or another "
            "sandbox. With Docker, add: --security-opt seccomp=unconfined"
        )
    return "No setting that forbids user namespaces was found. To try them, run: unshare -Ur true"


def _sysctl(name: str) -> str | None:
    with suppress(OSError):
        return Path("/proc/sys", *name.split(".")).read_text().strip()
    return None


def _set_sysctl(name: str, value: int, kind: str = "User") -> str:
    file = "/etc/sysctl.d/60-gatewayd.conf"
    return _advice(
        f"{kind} namespaces are turned off ({name} is 0). To turn them on",
        f"echo '{name} = {value}' | sudo tee -a {file}",
        f"sudo sysctl -p {file}",
    )


def _advice(cause: str, *commands: str) -> str:
    return "\n  ".join([f"{cause}, run:", *commands])
