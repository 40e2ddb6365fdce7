"""The tables of methods that the dispatcher serves. A handler's annotations are its wire types."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, TypeVar, get_type_hints

import msgspec

from gateway.core.config import Action
from gateway.core.decoding import decode_json
from gateway.core.errors import Invalid
from gateway.system.reasons import Reason

Context = TypeVar("Context")
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])
Condition = Callable[[Any], bool]  # On a call's parameters.


class Who(Enum):
    """The callers that a method admits. An `Action` in its place means any grant that has it."""

    PEER = auto()  # Anyone with the daemon's UID. The handler gets no authority.
    ANY_GRANT = auto()
    OWNER = auto()  # The owner of the workspace that the request is about.
    USER = auto()  # Whoever can reach the admin socket. It is about no one workspace.
    USER_OR_GRANT = auto()  # The handler gets an authority only from a grant.


class Effect(Enum):
    """The kind of effect that a method has, which decides when it is refused."""

    READS = auto()  # Its event may wait in memory while the log cannot be written.
    CHANGES = auto()  # Refused while the log cannot be written.
    ENDS = auto()  # It only takes away, so it works in a replaced workspace and during a stop too.


@dataclass(frozen=True)
class Method(Generic[Context]):
    """One method of a plane: its handler, who may call it, its effect and its wire types."""

    name: str
    who: Who
    action: Action | None
    effect: Effect
    changes_if: Condition | None  # For a method that changes something only when asked to.
    waits_if: Condition | None  # Such a call is given up when its client leaves.
    handler: Callable[[Context, Any], Awaitable[Any]]
    params: Any
    result: Any
    decoder: msgspec.json.Decoder[Any]

    def decode(self, params: msgspec.Raw) -> Any:
        return decode_json(self.decoder, params, Reason.INVALID_PARAMS)


def always(_params: object) -> bool:
    return True


class MethodTable(dict[str, Method[Context]]):
    """The methods of one plane, by name."""

    def add(
        self,
        name: str,
        who: Who | Action,
        effect: Effect,
        *,
        changes_if: Condition | None = None,
        waits_if: Condition | None = None,
    ) -> Callable[[Handler], Handler]:
        """Register `async def handler(context, params: Params) -> Result`."""

        def register(handler: Handler) -> Handler:
            hints = get_type_hints(handler)
            self[name] = Method(
                name=name,
                who=who if isinstance(who, Who) else Who.ANY_GRANT,
                action=who if isinstance(who, Action) else None,
                effect=effect,
                changes_if=changes_if,
                waits_if=waits_if,
                handler=handler,
                params=hints["params"],
                result=hints["return"],
                decoder=msgspec.json.Decoder(hints["params"]),
            )
            return handler

        return register

    def find(self, name: str) -> Method[Context]:
        if name not in self:
            raise Invalid(Reason.METHOD_NOT_FOUND, f"there is no method {name[:128]!r}")
        return self[name]
