"""The settings of version managers and package managers, copied in without their credentials."""

import codecs
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from gateway.services.sandbox import host_secrets, interpreters
from gateway.services.sandbox.host_view import HostView
from gateway.system import credential_filter, mount_points, toolchains
from gateway.system.sandbox import Mount

MAX_BYTES = 64 << 10
MAX_FILES_IN_FOLDER = 32
_MAX_CERTIFICATE_BYTES = 1 << 20
PNPM_SETTINGS = ".config/pnpm/rc"
_IN_HOME = (
    ".npmrc",
    PNPM_SETTINGS,
    ".config/pnpm/config.yaml",
    ".config/pnpm/auth.ini",
    ".yarnrc",
    ".yarnrc.yml",
    ".bunfig.toml",
    ".pip/pip.conf",
    ".config/pip/pip.conf",
    ".config/uv/uv.toml",
    ".config/uv/.python-version",
    ".config/pypoetry/config.toml",
    ".config/pdm/config.toml",
    ".cargo/config.toml",
    ".cargo/config",
    ".config/go/env",
    ".gemrc",
    ".m2/settings.xml",
    ".condarc",
    ".mambarc",
    ".config/conda/.condarc",
    ".conda/environments.txt",
    ".asdfrc",
    ".config/mise/settings.toml",
    ".config/mise/mise.lock",
)
# Looked for in every folder above the root, and in the home directory.
_VERSION_FILES = (
    ".tool-versions",
    ".python-version",
    ".nvmrc",
    ".node-version",
    ".ruby-version",
    ".java-version",
    ".go-version",
    ".sdkmanrc",
    "rust-toolchain",
    "rust-toolchain.toml",
)
# These too, each followed by `.toml`, `.local.toml` or `.MISE_ENV.toml`.
_MISE_STEMS = (
    "mise",
    ".mise",
    "mise/config",
    ".mise/config",
    ".config/mise",
    ".config/mise/config",
    ".config/mise/mise",
)
_ABOVE_ROOT = (*_VERSION_FILES, ".cargo/config.toml", ".yarnrc.yml", "uv.toml")
# These would otherwise be visible as they are, or missing from a toolchain that is.
_SYSTEM_FILES = ("/etc/pip.conf", "/etc/uv/uv.toml", "/etc/conda/.condarc", "/etc/npmrc")
_IN_PREFIX = ("etc/npmrc", ".condarc")
# The variables that move a file or folder outside. Inside it is always at its usual place.
_MOVED_BY = (
    (".npmrc", "NPM_CONFIG_USERCONFIG"),
    (".npmrc", "npm_config_userconfig"),
    (".config/pip/pip.conf", "PIP_CONFIG_FILE"),
    (".config/uv/uv.toml", "UV_CONFIG_FILE"),
    (".config/mise/config.toml", "MISE_GLOBAL_CONFIG_FILE"),
    (".config/mise", "MISE_CONFIG_DIR"),
    (".config/go/env", "GOENV"),
    (".condarc", "CONDARC"),
    (".asdfrc", "ASDF_CONFIG_FILE"),
    (".cargo", "CARGO_HOME"),
    (".config", "XDG_CONFIG_HOME"),
)
_CERTIFICATES = re.compile(
    r"""(?im)^\s*(?:cafile|cert|cainfo|ssl_verify|\w*caFilePath)[\s=:"']+(~?/[^\n"']*)"""
)


class ToolSettings:
    """The tools' settings files for one sandbox, as text with no credentials in it.

    `environ` is the user's environment, and `env` the sandbox's.
    """

    def __init__(self, view: HostView, environ: Mapping[str, str], env: Mapping[str, str]) -> None:
        self._view, self._environ, self._env = view, environ, env
        self.texts: dict[str, str] = {}  # By the path inside.
        self._absent: list[str] = []
        self._sources = dict(self._files())
        for path, outside in self._sources.items():
            if (text := self._read(outside)) is None:
                self._absent.append(path)
            else:
                self.texts[path] = text

    def _files(self) -> Iterator[tuple[str, str]]:
        """Every settings file that may exist, as its path inside and its path outside."""
        home, names = self._view.home, list(_IN_HOME)
        with suppress(OSError):
            more = sorted(os.listdir(self._outside(".config/mise/conf.d")))[:MAX_FILES_IN_FOLDER]
            names += [f".config/mise/conf.d/{name}" for name in more if name.endswith(".toml")]
        profiles = re.findall(r"[\w-]+", self._env.get("MISE_ENV", ""))[:MAX_FILES_IN_FOLDER]
        variants = ["", ".local", *(f".{p}{local}" for p in profiles for local in ("", ".local"))]
        of_mise = [f"{stem}{variant}.toml" for stem in _MISE_STEMS for variant in variants]
        in_place = [*map(Path, _SYSTEM_FILES)]
        for entry in toolchains.path_entries(self._env.get("PATH", "")):
            if entry.endswith("bin") and not self._view.is_in_checkout(entry):
                in_place += [Path(entry).parent / name for name in _IN_PREFIX]
        for folder in Path(self._view.root).parents:
            in_place += [folder / name for name in (*_ABOVE_ROOT, *of_mise)]
        yield from ((str(path), str(path)) for path in in_place)
        names += [*_VERSION_FILES, *of_mise]
        yield from ((f"{home}/{name}", self._outside(name)) for name in names)

    def _outside(self, name: str) -> str:
        for moved, variable in _MOVED_BY:
            place = self._environ.get(variable, "")
            if place.startswith("/") and f"{name}/".startswith(f"{moved}/"):
                return os.path.normpath(place + name.removeprefix(moved))
        return f"{self._view.home}/{name}"

    def _read(self, path: str) -> str | None:
        view = self._view
        if not os.path.isfile(path) or not (real := view.follow(path)):
            return None
        if view.is_off_limits(real) or host_secrets.is_secret(view.settings.policy, real):
            view.note_missing(path, "it is a secret")
            return None
        try:
            content = toolchains.read_real_file(real, MAX_BYTES)
            is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = content.decode("utf-16" if is_wide else "utf-8-sig", "replace")
            if path.endswith((".toml", ".lock", "cargo/config")) or "\n[toolchain]" in f"\n{text}":
                return credential_filter.scrub_toml(text)
            if os.path.basename(path) in _VERSION_FILES:
                return credential_filter.scrub_versions(text)
            if path.endswith(".xml"):
                return credential_filter.scrub_xml(text)
            return credential_filter.scrub_lines(text, self._env)
        except OSError as error:
            view.note_missing(path, f"it could not be read ({error.strerror})")
        except ValueError:  # Its message could quote a token.
            view.note_missing(path, "it could not be parsed to take out its credentials")
        return None

    def _show_what_is_named(self, text: str, named_in: str) -> None:
        """Show the toolchains and certificates that a settings file names."""
        view = self._view
        interpreters.show_path_versions(view, text)
        for name in _CERTIFICATES.findall(text)[: interpreters.MAX_POINTERS]:
            path = os.path.normpath(os.path.expanduser(name.strip()))
            with suppress(OSError):
                if real := view.follow(path, named_in):
                    content = toolchains.read_real_file(real, _MAX_CERTIFICATE_BYTES)
                    if b"CERTIFICATE-----" in content and b"PRIVATE KEY" not in content:
                        view.show_tool(path, real)

    def show(self, private_home: Path, chosen: list[str]) -> None:
        """Mount the texts. The paths in `chosen`, which the profile names, come as they are."""
        view = self._view
        # A file that could not be scrubbed must not show through a mount above it.
        blanked = {path: "" for path in self._absent if os.path.isfile(path) and view.has(path)}
        for path, text in (blanked | self.texts).items():
            self._show_what_is_named(text, self._sources[path])
            inside = view.resolve_inside(path)
            is_users = view.writes_to_host(inside)
            if path not in chosen and not is_users and view.may_cover(inside):
                view.put(Mount("text", inside, content=text))
        # An empty file where the user's was would hide a version file further up.
        for path in self._absent:
            if path.startswith(f"{view.home}/") and path not in self.texts:
                mount_points.remove_placeholder(str(private_home), path[len(view.home) + 1 :])
