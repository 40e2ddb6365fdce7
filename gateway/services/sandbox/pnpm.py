"""Where pnpm keeps its store outside. It refuses a `node_modules` that came from another."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gateway.services.sandbox.host_view import HostView, is_usable
from gateway.services.sandbox.tool_settings import PNPM_SETTINGS
from gateway.system.paths import is_within
from gateway.system.toolchains import normalized, read_real_file

_MAX_MODULES_FILE_BYTES = 4 << 20
_RECORDED = re.compile(r"""storeDir"?: {0,4}["']?(/[^\0\r\n"']{0,1000})/v\d+\b""")
_CONFIGURED = re.compile(r"""(?m)^store(?:-dir|Dir) *[=:] *["']?([^\n"']+)""")


def _stores_above(root: str) -> list[str]:
    return [str(folder / ".pnpm-store") for folder in reversed(Path(root).parents)]


def store_in_use(root: str) -> str | None:
    """A sandbox can write the file that says so. It therefore only picks among usual places."""
    with suppress(OSError):
        modules = read_real_file(f"{root}/node_modules/.modules.yaml", _MAX_MODULES_FILE_BYTES)
        start = max(modules.find(b"storeDir"), 0)
        if recorded := _RECORDED.match(os.fsdecode(modules[start : start + 4096])):
            store = normalized(recorded[1])
            if store in _stores_above(root) or is_within(store, root):
                return store
    return None


def configured_store(
    view: HostView, environ: Mapping[str, str], texts: Mapping[str, str]
) -> str | None:
    """By the user's variables and settings files. `texts` has those files by their path."""
    variables = ("pnpm_config_store_dir", "npm_config_store_dir")
    named = [value for name, value in environ.items() if name.lower() in variables]
    for name in (".config/pnpm/config.yaml", ".npmrc", PNPM_SETTINGS):
        file = f"{view.home}/{name}"
        for store in _CONFIGURED.findall(texts.get(file, ""))[-1:]:
            named += [] if view.settings.writable.holding(file) else [store.strip()]
    return next(map(normalized, filter(is_usable, map(os.path.expanduser, named))), None)


def store_on_another_disk(root: str, home: str) -> str | None:
    """pnpm then uses the highest folder of the root's file system that it can write."""
    with suppress(OSError):
        disk = os.stat(root).st_dev
        for store in _stores_above(root) if disk != os.stat(home).st_dev else ():
            folder = os.path.dirname(store)
            if os.stat(folder).st_dev == disk and os.access(folder, os.W_OK):
                return store
    return None
