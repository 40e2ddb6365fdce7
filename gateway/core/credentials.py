"""The secrets by which a request names its grant: Nebula tokens and Pi capability handles."""

import secrets

from gateway.core.dispatcher import Call
from gateway.core.errors import Denied, Rule
from gateway.core.grants import Grant, ending_denial
from gateway.core.state import Credential, State, fingerprint
from gateway.system.clock import Clock
from gateway.system.private_files import write_private_file
from gateway.system.reasons import Reason

HANDLE_PREFIX = "gwh_"  # Lets a handle be recognized without looking it up.
TOKEN_LENGTH = 32  # Nebula's clients accept nothing but 32 hex digits.


def new_token() -> str:
    return secrets.token_hex(TOKEN_LENGTH // 2)


class Credentials:
    """The tokens and handles of the live grants."""

    def __init__(self, state: State, clock: Clock) -> None:
        self._state, self._clock = state, clock
        self._live: dict[str, Grant] = {}
        self._by_token: dict[bytes, Grant] = {}
        self._hashes: dict[Grant, list[bytes]] = {}
        self._tokens: dict[Grant, str] = {}

    async def enroll(self, grant: Grant, hashes: list[bytes], token: str | None) -> None:
        """Accept the grant's tokens, and see that its credential file holds one of them."""
        file = grant.directory.token_file
        if token is None and file.is_file():
            token = file.read_bytes().decode(errors="replace").strip()
        if token is None or fingerprint(token) not in hashes:
            # A reboot took the file. Tokens already given out stay valid beside the new one.
            token = new_token()
            await self._state.add_token(grant.record.key, token)
            hashes = [*hashes, fingerprint(token)]
        self._live[grant.record.key] = grant
        self._hashes[grant], self._tokens[grant] = hashes, token
        self._by_token.update(dict.fromkeys(hashes, grant))
        self.write_token_file(grant)

    def write_token_file(self, grant: Grant) -> None:
        file = grant.directory.token_file
        content = f"{self._tokens[grant]}\n".encode()
        if not file.is_file() or file.read_bytes() != content:
            write_private_file(file, content)

    def withdraw(self, grant: Grant) -> None:
        self._live.pop(grant.record.key, None)
        self._tokens.pop(grant, None)
        for digest in self._hashes.pop(grant, ()):
            del self._by_token[digest]

    def token_of(self, grant: Grant) -> str:
        if grant.ended:
            raise ending_denial(grant.record, grant.ended)
        return self._tokens[grant]

    def is_token(self, text: str) -> bool:
        return fingerprint(text) in self._by_token

    async def grant_for_token(self, call: Call, token: str) -> Grant:
        call.secret = token if len(token) >= TOKEN_LENGTH else ""
        call.check_peer()
        if grant := self._by_token.get(fingerprint(token)):
            return self._if_live(call, grant)
        return self._live_grant_of(call, await self._state.find_credential("token", token))

    async def mint_handle(self, grant: Grant, terms: bytes) -> str:
        """Make a Pi handle. `terms` is what was promised with it, and is returned at the bind."""
        handle = HANDLE_PREFIX + secrets.token_urlsafe(32)
        await self._state.add_handle(grant.record.key, handle, terms)
        return handle

    async def grant_for_handle(self, call: Call, handle: str) -> tuple[Grant, bytes]:
        call.secret = handle
        call.check_peer()
        found = await self._state.find_credential("handle", handle)
        grant = self._live_grant_of(call, found)
        assert found
        return grant, found.terms

    async def spend_handle(self, handle: str) -> None:
        if not await self._state.spend(handle):
            raise Denied(
                Reason.HANDLE_SPENT,
                "this handle has been bound before (rule: one bind each); "
                "get a new one with `gatewayd grant`",
                Rule("credential"),
            )

    def _if_live(self, call: Call, grant: Grant) -> Grant:
        call.record = grant.record
        grant.require_live(self._clock.now())
        return grant

    def _live_grant_of(self, call: Call, found: Credential | None) -> Grant:
        if found is None:
            raise Denied(
                Reason.UNKNOWN_CREDENTIAL,
                "no grant has this credential; get one with `gatewayd grant`",
                Rule("credential"),
            )
        call.record = found.record
        if grant := self._live.get(found.record.key):
            return self._if_live(call, grant)
        raise ending_denial(found.record, found.ended or "revoked")
