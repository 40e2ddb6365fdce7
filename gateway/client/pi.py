"""The client for a grant's files, which makes the same calls as Pi Daemon."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

import msgspec

from gateway.client.transport import DEFAULT_TIMEOUT, ClientError, Transport
from gateway.core.lines import Lines
from gateway.planes.framing import encode_json, encode_line
from gateway.planes.pi import wire

T = TypeVar("T")


def _optional(digest: str | None) -> str | msgspec.UnsetType:
    return msgspec.UNSET if digest is None else digest


class FilesClient:
    """A client for a grant's files.

    It binds a descriptor, which can be bound only once. It is not for several threads at a time.
    """

    def __init__(
        self, descriptor: Mapping[str, Any], timeout: float | None = DEFAULT_TIMEOUT
    ) -> None:
        given = msgspec.convert(descriptor, wire.Descriptor)
        binding = given.binding
        self._identity: wire.Identity = (
            given.protocol_version,
            given.adapter_id,
            given.adapter_version,
            binding.host_instance_id,
            binding.session_id,
            binding.generation,
        )
        self._max_request_bytes = given.limits.max_request_bytes
        self._transport = Transport(given.endpoint.path, Lines(wire.MAX_BYTES), timeout)
        bind = wire.Bind(*self._identity, binding.capability_handle, given.operations, given.limits)
        try:
            self._transport.exchange(encode_line(bind))
        except ClientError:
            self.close()
            raise

    def list(self, path: str = ".", max_entries: int = wire.MAX_ITEMS) -> wire.ListResult:
        return self._invoke("fs.list", wire.ListRequest(path, max_entries), wire.ListResult)

    def stat(self, path: str) -> wire.StatResult:
        return self._invoke("fs.stat", wire.StatRequest(path), wire.StatResult)

    def read(self, path: str, offset: int = 0, max_bytes: int = wire.MAX_BYTES) -> wire.ReadResult:
        return self._invoke("fs.read", wire.ReadRequest(path, offset, max_bytes), wire.ReadResult)

    def search(self, query: str, path: str = ".", max_results: int = 1000) -> wire.SearchResult:
        request = wire.SearchRequest(path, query, max_results)
        return self._invoke("fs.search", request, wire.SearchResult)

    def write(
        self, path: str, content: str, *, overwrite: bool = True, expected_digest: str | None = None
    ) -> wire.WriteResult:
        request = wire.WriteRequest(
            path=path,
            content=content,
            create=True,
            overwrite=overwrite,
            expected_digest=_optional(expected_digest),
        )
        return self._invoke("fs.write", request, wire.WriteResult)

    def edit(
        self, path: str, edits: Sequence[tuple[str, str]], *, expected_digest: str | None = None
    ) -> wire.EditResult:
        """Replace texts in a file. Each edit is an exact old text, and the new text for it."""
        replacements = [wire.Replacement(old, new) for old, new in edits]
        request = wire.EditRequest(path, replacements, _optional(expected_digest))
        return self._invoke("fs.edit", request, wire.EditResult)

    def _invoke(self, operation: wire.Operation, payload: object, result: type[T]) -> T:
        key = os.urandom(8).hex()
        raw = msgspec.Raw(encode_json(payload))
        line = encode_line(wire.Invoke(*self._identity, key, key, operation, raw))
        if len(line) > self._max_request_bytes:  # Sending it would end the binding.
            raise ClientError(
                "request_too_large", f"a call is at most {self._max_request_bytes} bytes"
            )
        reply = msgspec.json.decode(self._transport.exchange(line))
        if reply.get("requestId") != key:  # The late answer to a call that was interrupted.
            self.close()
            raise ClientError("out_of_step", "the reply is to another call; bind a new descriptor")
        if not reply["ok"]:
            raise ClientError(reply["error"]["code"], reply["error"]["message"])
        return msgspec.convert(reply["data"], result)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
