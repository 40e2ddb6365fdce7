"""The form of a path in a file call, and the meaning of the system's errors about it."""

import errno
import re
from types import TracebackType

from gateway.core.errors import Denied, GatewayError, Invalid, NotFound, Refused, Rule
from gateway.system.directories import NotRegularFileError
from gateway.system.reasons import Reason

MAX_PATH_BYTES = 4096
# A write's temporary file. No call may name one: it holds another path's content, under rules
# that are not that path's.
STAGING_PREFIX = ".gatewayd-"
_STAGING_NAME = re.compile(rf"{re.escape(STAGING_PREFIX)}[0-9a-f]{{16}}\.tmp\Z", re.IGNORECASE)
_MALFORMED = re.compile(r"[\x00-\x1f\x7f\\\ud800-\udfff]|(?:^|/)\.{0,2}(?:/|\Z)")
_UNCARRIABLE_NAME = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")

_ERRORS: dict[int | None, tuple[type[GatewayError], Reason, str]] = {
    errno.ENOENT: (NotFound, Reason.NOT_FOUND, "does not exist"),
    errno.ENOTDIR: (Refused, Reason.NOT_A_DIRECTORY, "is not a directory, or lies under a file"),
    errno.EISDIR: (Refused, Reason.IS_A_DIRECTORY, "is a directory"),
    errno.EACCES: (Refused, Reason.PERMISSION_DENIED, "is closed by its file permissions"),
    errno.EPERM: (Refused, Reason.PERMISSION_DENIED, "is closed by its file permissions"),
    errno.EROFS: (Refused, Reason.READ_ONLY_FILE_SYSTEM, "is on a read-only file system"),
    errno.ENAMETOOLONG: (Invalid, Reason.INVALID_PATH, "has a name that is too long"),
    errno.EFBIG: (Refused, Reason.FILE_TOO_LARGE, "is too large"),
}


def is_clean(path: str) -> bool:
    return (
        not _MALFORMED.search(path)
        and len(path.encode()) <= MAX_PATH_BYTES
        and not _STAGING_NAME.match(path, path.rfind("/") + 1)
    )


def unlistable(names: list[str]) -> list[str]:
    """Names that a frame cannot carry, and those of our own temporary files."""
    text = "/".join(names)
    if text.isprintable() and STAGING_PREFIX not in text.lower():
        return []
    return [name for name in names if _UNCARRIABLE_NAME.search(name) or _STAGING_NAME.match(name)]


def parse_path(text: str, *, file: bool = False) -> str:
    """A path relative to the root, which comes back as the empty path."""
    if file and (text == "." or text.endswith("/")):
        raise Refused(Reason.IS_A_DIRECTORY, "the path names a directory")
    path = text.removesuffix("/")
    if path == ".":
        return ""
    if not is_clean(path):
        raise Invalid(
            Reason.INVALID_PATH,
            f"a path is relative and normalized, at most {MAX_PATH_BYTES} bytes, "
            "without `..`, backslashes or control characters, and not a write's temporary file",
        )
    return path


class translate_os_errors:
    """A block in which the system's errors become refusals that name `path`."""

    __slots__ = ("_path",)

    def __init__(self, path: str) -> None:
        self._path = path or "."

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, NotRegularFileError):
            raise Refused(
                Reason.NOT_A_REGULAR_FILE, f"{self._path} is not a regular file"
            ) from None
        if isinstance(error, OSError) and error.errno == errno.ELOOP:
            raise Denied(
                Reason.SYMLINK,
                f"{self._path} goes through a symlink (rule: none is followed); use its real path",
                Rule("symlink", subject=self._path),
            ) from None
        if isinstance(error, OSError) and error.errno in _ERRORS:
            kind, reason, finding = _ERRORS[error.errno]
            raise kind(reason, f"{self._path} {finding}") from None
