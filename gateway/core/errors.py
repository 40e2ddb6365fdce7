"""The failures that a caller is told about. Each plane maps them to its own codes."""

import errno
from typing import Any

import msgspec

from gateway.system.errors import HostError
from gateway.system.reasons import Reason


class GatewayError(Exception):
    """The base of the failures that a caller is told about.

    `reason` names the cause in the log. The message never holds a secret or a file's content.
    """

    def __init__(self, reason: Reason, message: str, details: Any = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.details = details


class Rule(msgspec.Struct, frozen=True, omit_defaults=True):
    """The rule behind a denial: what would have to change, and for what."""

    name: str  # A config key, such as `write` or `protected.secrets`, or a fixed rule's name.
    holder: str | None = None  # The grant that has the rule: the caller, or an ancestor.
    operation: str | None = None  # What was asked for, such as `read` or an action.
    subject: str | None = None  # The path, pane or kind that it was asked for.
    pattern: str | None = None  # The glob that matched.


class Denied(GatewayError):
    """A request for which the caller lacks the authority. `rule` says what forbids it."""

    def __init__(self, reason: Reason, message: str, rule: Rule) -> None:
        super().__init__(reason, message)
        self.rule = rule


class Ended(Denied):
    """A call that was cut short because the caller's grant ended."""


class Cancelled(GatewayError):
    """A request that the client took back."""


class Invalid(GatewayError):
    """A request that is malformed, whatever the state of the world."""


class NotFound(GatewayError):
    """A request for something that does not exist, or that the caller may not know of."""


class Hidden(Denied, NotFound):
    """A request for something that belongs to another grant.

    The log has a denial, and the caller is told no more than if the thing did not exist.
    """


class Refused(GatewayError):
    """A request that is well formed and allowed, but cannot be done as things stand."""


class Unavailable(GatewayError):
    """A request that cannot be served now, and may work later."""


class StorageError(Unavailable):
    """A failure of storage: a disk is full or a store is damaged."""


class InternalError(GatewayError):
    """A bug in gatewayd."""


def invalid_params(message: str) -> Invalid:
    return Invalid(Reason.INVALID_PARAMS, message)


def explain(error: BaseException) -> GatewayError:
    """Give any failure the form in which it is reported."""
    import sqlite3  # Not before it is needed, since every command loads this module.

    match error:
        case GatewayError():
            return error
        case BaseExceptionGroup():
            return explain(error.exceptions[0])
        case HostError(reason=Reason.STORE_TOO_NEW):
            return StorageError(error.reason, str(error))
        case HostError():
            return Refused(error.reason, str(error))
        case sqlite3.DatabaseError() if not isinstance(error, sqlite3.ProgrammingError):
            return StorageError(Reason.STORAGE_ERROR, f"the store cannot be used: {error}")
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return StorageError(Reason.DISK_FULL, "the disk is full")
        case OSError(errno=errno.EMFILE | errno.ENFILE | errno.ENOMEM | errno.EAGAIN):
            return Unavailable(Reason.OUT_OF_RESOURCES, f"the daemon is short: {error.strerror}")
        case OSError():
            return Refused(Reason.SYSTEM_ERROR, str(error))
    return InternalError(Reason.INTERNAL_ERROR, f"unexpected {type(error).__name__}; see the log")
