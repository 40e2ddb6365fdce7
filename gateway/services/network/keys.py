"""The keys that are kept out of one grant's sandboxes, and the placeholders that stand for them."""

import os
import re
import shlex
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

import trio

from gateway.core.config import Config, Key
from gateway.core.errors import GatewayError, Refused
from gateway.core.grants import Grant
from gateway.core.hosts import Destination, HostRule
from gateway.core.settings import Settings
from gateway.core.state import fingerprint
from gateway.services.network.record import KeyRecord, NetworkRecord
from gateway.system import processes, toolchains
from gateway.system.command import Command
from gateway.system.errors import HostError
from gateway.system.reasons import Reason
from gateway.system.settings_copy import PLACEHOLDER_END

MAX_KEY_BYTES = 16384
COMMAND_SECONDS = 60  # A password manager may have to ask first.
SHORTEST_SEARCHED = 8  # A shorter key would be found in any text.
_KEY = re.compile(r"[!-~]+")


class Swap(NamedTuple):
    """A placeholder that the proxy replaces with the key `name` in a request's headers."""

    name: str
    placeholder: bytes
    headers: frozenset[bytes]  # In lower case. Empty stands for all.


def keys_of(config: Config, grant: Grant, passed: Container[str]) -> dict[str, Key]:
    """The keys to hide from a grant, by name.

    If two use one variable, the profile's key outranks that of the agent's kind. A key that is
    hidden from an ancestor, or by a ceiling, counts only if its variable is `passed` into the
    sandbox.
    """

    def of_kind(member: Grant) -> tuple[str, ...]:
        return kind.keys if (kind := config.kinds.get(member.kind or "")) else ()

    own = (*of_kind(grant), *grant.rules.keys)
    if missing := [name for name in own if name not in config.keys]:
        message = f"the config has no `[keys.{missing[0]}]` any more; put it back"
        raise Refused(Reason.KEY_UNAVAILABLE, message)
    others = [name for member in grant.lineage for name in of_kind(member)]
    others += [n for g in grant.lineage for p in (g.profile, *g.record.ceilings) for n in p.keys]
    others = [name for name in others if name in config.keys]
    names = (*(name for name in others if config.keys[name].variable in passed), *own)
    by_variable = {config.keys[name].variable: name for name in names}
    return {name: config.keys[name] for name in by_variable.values()}


class HiddenKeys:
    """The API keys that the proxy holds for one grant, whose sandboxes see only placeholders.

    The values are kept in memory alone. `ancestors` are the hidden keys of the grant's ancestors.
    """

    def __init__(
        self,
        settings: Settings,
        grant: Grant,
        record: NetworkRecord,
        ancestors: Sequence["HiddenKeys"],
    ) -> None:
        self._settings = settings
        self._grant = grant
        self._record = record
        self._ancestors = ancestors
        self.records = record.stored.keys
        self._values: dict[str, str] = {}
        self._read_lock = trio.Lock()
        self._failed: set[str] = set()  # Not read again, or a sandbox could run a command at will.

    async def load(self, environ: Mapping[str, str], passed: Container[str]) -> None:
        """Read the grant's keys, and skip any that is not set.

        A placeholder for a key that does not exist would displace the agent's own login.
        """
        async with self._read_lock:
            self.recover(environ)
            for name, key in keys_of(self._settings.config, self._grant, passed).items():
                if name not in self.records and (value := await self._read(name, key, environ)):
                    self.records[name] = KeyRecord(key.variable, key.hosts, key.headers, "")
                    self._keep(name, value)

    def hide_in(self, env: Mapping[str, str]) -> dict[str, str]:
        """A copy of `env` with a placeholder in each key's variable, and wherever its value is."""
        hidden = dict(env)
        for name, record in self.records.items():
            placeholder = self._placeholder(name)
            for value in (self._values.get(name, ""), env.get(record.variable, "").strip()):
                if len(value) >= SHORTEST_SEARCHED:
                    hidden = {k: v.replace(value, placeholder) for k, v in hidden.items()}
            hidden[record.variable] = placeholder
        return hidden

    def base_url_notices(self, env: Mapping[str, str]) -> list[str]:
        """Notices of the base URLs that would get a placeholder where they expect the key."""
        notices = {}
        for name, record in reversed(self.records.items()):
            maker = record.variable.partition("_")[0]
            for variable in (v for v in env if v.endswith("_BASE_URL") and maker in v.split("_")):
                if not self._goes_to(env[variable]):
                    notices[variable] = (
                        f"{variable} names a host that does not get {record.variable}. If it "
                        f"should, and speaks TLS, add it to `keys.{name}.hosts` and start again"
                    )
        return list(notices.values())

    def _goes_to(self, url: str) -> bool:
        try:
            parts = urlsplit(url)
            destination = Destination(parts.hostname or "", parts.port or 443)
        except ValueError:
            return False
        return parts.scheme == "https" and bool(self.swaps_for(destination))

    @property
    def hosts(self) -> list[str]:
        named = (host for record in self.records.values() for host in record.hosts)
        return sorted({HostRule.parse(host).host for host in named})

    def swaps_for(self, destination: Destination) -> list[Swap]:
        def is_for(rule: HostRule) -> bool:
            return rule.host == destination.host and rule.matches(destination)

        return [
            Swap(
                name,
                self._placeholder(name).encode(),
                frozenset(header.lower().encode() for header in record.headers),
            )
            for name, record in self.records.items()
            if any(map(is_for, map(HostRule.parse, record.hosts)))
        ]

    async def value_of(self, name: str) -> bytes:
        """The value of a key. After a restart, a key that has a file or a command is read again."""
        if name not in self._values:
            async with self._read_lock:
                if name not in self._values and (key := self._rereadable(name)):
                    try:
                        self._keep(name, await self._read(name, key, os.environ))
                    except Refused:
                        self._failed.add(name)
                        raise
        if name not in self._values:
            raise Refused(Reason.KEY_LOST, self.describe_loss(name))
        return self._values[name].encode()

    def lost(self) -> list[str]:
        """The names of the keys whose values were lost in a restart, and cannot be read again."""
        return [n for n in self.records if n not in self._values and not self._rereadable(n)]

    def describe_loss(self, name: str) -> str:
        variable = self.records[name].variable
        return (
            f"the {variable} of {self._grant.name!r} was lost in a restart of the daemon. "
            f"In a shell where that is set, the user runs: gatewayd keys --supply --workspace "
            f"{shlex.quote(self._grant.workspace.path)}"
        )

    def recover(self, environ: Mapping[str, str]) -> None:
        """Take lost keys from `environ`, but only where the value is the very same.

        Another value could be that of another account.
        """
        for name in self.records.keys() - self._values.keys():
            value = environ.get(self.records[name].variable, "").strip()
            if fingerprint(value).hex() == self.records[name].fingerprint:
                self._values[name] = value

    def supply(self, environ: Mapping[str, str]) -> None:
        """Take whatever values the user gives for the keys that were lost."""
        for name in self.lost():
            variable = self.records[name].variable
            if value := environ.get(variable, "").strip():
                self._keep(name, _checked(name, value, variable))

    def _placeholder(self, name: str) -> str:
        """The text that stands for a key.

        It need not be secret: it works only in this grant's namespace.
        """
        return f"{self._grant.record.key}-{fingerprint(name).hex()[:8]}{PLACEHOLDER_END}"

    def _keep(self, name: str, value: str) -> None:
        self._values[name] = value
        self.records[name].fingerprint = fingerprint(value).hex()
        self._record.save()

    def _rereadable(self, name: str) -> Key | None:
        key = self._settings.config.keys.get(name)
        return key if key and (key.file or key.command) and name not in self._failed else None

    async def _read(self, name: str, key: Key, environ: Mapping[str, str]) -> str:
        """Read a key from an ancestor, its variable, its file or its command.

        Empty if it comes from a variable that is not set.
        """
        inherited = (keys._values[name] for keys in self._ancestors if name in keys._values)  # noqa: SLF001
        if value := next(inherited, ""):
            return value
        if not (key.file or key.command):
            value = environ.get(key.variable, "").strip()
            return _checked(name, value, key.variable) if value else ""
        source = key.file or "its command"
        try:
            content = await (self._from_file(key.file) if key.file else self._run(key, environ))
        except (OSError, HostError, GatewayError) as error:
            cause = getattr(error, "strerror", None) or error
            raise Refused(Reason.KEY_UNAVAILABLE, f"keys.{name}: {source}: {cause}") from None
        return _checked(name, content.decode("utf-8-sig", "replace").strip(), source)

    async def _from_file(self, file: str) -> bytes:
        path = os.path.expanduser(file)
        if place := self._settings.writable.holding(path):
            raise Refused(
                Reason.KEY_UNAVAILABLE, f"agents can read and write in {place}; move it out"
            )
        return await trio.to_thread.run_sync(
            toolchains.read_real_file, os.path.realpath(path), MAX_KEY_BYTES
        )

    async def _run(self, key: Key, environ: Mapping[str, str]) -> bytes:
        """Run a key's command and return its output, none of which ever goes into an error."""
        programs, given = self._settings.programs, key.command
        program, *rest = ("/bin/sh", "-c", given) if isinstance(given, str) else given
        argv = [programs.require(os.path.expanduser(program)), *rest]
        command = Command(argv, programs.environment(environ), "/")
        done = await processes.run(command, seconds=COMMAND_SECONDS, limit=MAX_KEY_BYTES + 1)
        if done.timed_out:
            raise Refused(Reason.KEY_UNAVAILABLE, f"took over {COMMAND_SECONDS} s")
        if done.status:
            raise Refused(Reason.KEY_UNAVAILABLE, f"exited with {done.status}; run it to see why")
        return bytes(done.stdout.head)


def _checked(name: str, value: str, source: str) -> str:
    if not _KEY.fullmatch(value) or len(value) > MAX_KEY_BYTES:
        raise Refused(
            Reason.KEY_UNAVAILABLE,
            f"keys.{name}: {source} must give one word of ASCII, of at most {MAX_KEY_BYTES} bytes",
        )
    return value
