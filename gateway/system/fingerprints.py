"""Short values that change when a file or a folder does."""

import hashlib
import os
import stat

from gateway.system import nofollow
from gateway.system.directories import signature

MAX_READ_BYTES = 1 << 20  # A larger file is known by its size and times.
MAX_ENTRIES = 20_000  # Of a folder. One with more has a new fingerprint each time.


def of_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def fingerprint(path: str, *, by_content: bool = True) -> str:
    """The fingerprint of what is at `path`, or empty if absent.

    It blocks and follows no symlink.
    """
    found = nofollow.status(path)
    if found is None:
        return ""
    if stat.S_ISLNK(found.st_mode):
        return of_text(os.path.realpath(path))
    if stat.S_ISDIR(found.st_mode):
        entries = list(nofollow.walk(path, MAX_ENTRIES))
        if len(entries) == MAX_ENTRIES:
            return os.urandom(16).hex()
        files = (entry.path for entry in entries if not entry.is_dir(follow_symlinks=False))
        return of_text(repr(sorted((f, fingerprint(f, by_content=False)) for f in files)))
    content = nofollow.read(path, MAX_READ_BYTES) if by_content else None
    if content is None:
        return of_text(str(signature(found)))
    return hashlib.sha256(b"%o %b" % (found.st_mode, content)).hexdigest()[:32]
