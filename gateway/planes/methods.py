"""A plane's table of methods. A handler's annotations are its wire types."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, get_type_hints

import msgspec

from gateway.core.config import Action
from gateway.core.errors import Invalid
from gateway.planes.framing import decode_json

Context = TypeVar("Context")
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])


@dataclass(frozen=True)
class Method(Generic[Context]):
    name: str
    handler: Callable[[Context, Any], Awaitable[Any]]
    params: Any
    result: Any
    action: Action | None
    changes: bool  # Refused while the log cannot be written.
    traits: frozenset[str]  # What the plane's own dispatcher asks about.
    decoder: msgspec.json.Decoder[Any]

    def decode(self, params: msgspec.Raw) -> Any:
        return decode_json(self.decoder, params, "invalid_params")


class MethodTable(dict[str, Method[Context]]):
    def add(
        self, name: str, action: Action | None, *traits: str, changes: bool = False
    ) -> Callable[[Handler], Handler]:
        """Register `async def handler(context, params: Params) -> Result`."""

        def register(handler: Handler) -> Handler:
            hints = get_type_hints(handler)
            params, result = hints["params"], hints["return"]
            decoder = msgspec.json.Decoder(params)
            self[name] = Method(
                name, handler, params, result, action, changes, frozenset(traits), decoder
            )
            return handler

        return register

    def find(self, name: str) -> Method[Context]:
        if name not in self:
            raise Invalid("method_not_found", f"there is no method {name[:128]!r}")
        return self[name]
