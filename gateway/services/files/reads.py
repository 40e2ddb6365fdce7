"""Stat, list and read. Small ones finish on the event loop: a thread costs more than they do."""

import codecs
import math
import os
import stat
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import trio

from gateway.core.authority import Authority
from gateway.core.errors import Refused
from gateway.services.files.paths import translate_os_errors, unlistable
from gateway.system import directories
from gateway.system.reasons import Reason

INLINE_READ_BYTES = 256 * 1024
INLINE_LIST_ENTRIES = 2048
INLINE_POLICY_QUESTIONS = 16  # One may read a file, to see whether it holds a key.
MAX_DIRECTORY_ENTRIES = 1_000_000


class WouldBlock(Exception):
    """A signal that the job is too large for the event loop. Ask again with `may_wait`."""


class Page(NamedTuple):
    """A part of a file's text."""

    text: str
    size: int
    eof: bool


class Listing(NamedTuple):
    """The entries of a folder that a grant may know of."""

    names: list[str]
    folders: set[str]  # Which of them are directories.
    truncated: bool


def stat_path(authority: Authority, path: str) -> os.stat_result:
    """The status of a file or directory that the grant may know of."""
    as_file = authority.can_read(path)
    if not as_file and not authority.can_read(path, directory=True):
        authority.require_read(path)
    with translate_os_errors(path):
        try:
            found = directories.stat_beneath(authority.root.fd, path)
            if not stat.S_ISDIR(found.st_mode):
                directories.require_regular(found)
        except OSError:
            authority.require_read(path)  # An error must not tell what is there.
            raise
    if stat.S_ISDIR(found.st_mode):
        authority.require_read(path, directory=True)
    elif not as_file:
        authority.require_read(path)
    return found


async def read_page(
    authority: Authority, path: str, offset: int, limit: int, *, may_wait: bool
) -> Page:
    """Up to `limit` bytes of text from `offset`, ending before a character that does not fit."""
    authority.require_read(path)
    with translate_os_errors(path):
        fd, found = directories.open_file(authority.root.fd, path)
    try:
        wanted = min(limit, found.st_size - offset)
        if wanted <= 0:
            return Page("", 0, True)
        if wanted <= INLINE_READ_BYTES:
            data = os.pread(fd, wanted, offset)
        elif not may_wait:
            raise WouldBlock
        else:
            data = await trio.to_thread.run_sync(os.pread, fd, wanted, offset)
    finally:
        os.close(fd)
    eof = len(data) < wanted or offset + wanted >= found.st_size
    try:
        text, size = codecs.utf_8_decode(data, "strict", eof)
    except UnicodeDecodeError as error:
        if offset and error.start == 0 and data[0] & 0xC0 == 0x80:
            raise Refused(
                Reason.OFFSET_INSIDE_CHARACTER, f"byte {offset} of {path} is inside a character"
            ) from None
        raise Refused(
            Reason.NOT_UTF8, f"byte {offset + error.start} of {path} is not UTF-8"
        ) from None
    if not size and not eof:
        raise Refused(Reason.PAGE_TOO_SMALL, f"the character at byte {offset} needs a larger page")
    return Page(text, size, eof)


async def list_directory(authority: Authority, path: str, limit: int, *, may_wait: bool) -> Listing:
    """The files and directories that the grant may know of, by name."""
    authority.require_read(path, directory=True)
    with translate_os_errors(path):
        try:
            fd = directories.open_directory(authority.root.fd, path)
        except OSError:
            authority.require_read(path)  # An error must not tell what is there.
            raise
    try:
        with os.scandir(fd) as scan:
            found = list(islice(scan, INLINE_LIST_ENTRIES))
            if len(found) < INLINE_LIST_ENTRIES:
                with suppress(WouldBlock):
                    return _select(authority, path, found, limit, INLINE_POLICY_QUESTIONS)
            if not may_wait:
                raise WouldBlock

            def finish() -> Listing:
                found.extend(islice(scan, MAX_DIRECTORY_ENTRIES))
                if len(found) > MAX_DIRECTORY_ENTRIES:
                    message = f"{path or '.'} has over {MAX_DIRECTORY_ENTRIES} entries"
                    raise Refused(Reason.DIRECTORY_TOO_LARGE, message)
                return _select(authority, path, found, limit, math.inf)

            return await trio.to_thread.run_sync(finish)
    finally:
        os.close(fd)


def _select(
    authority: Authority,
    path: str,
    found: list[os.DirEntry[str]],
    limit: int,
    most_questions: float,
) -> Listing:
    """It asks the policy only about the entries in doubt, which in most folders are none."""
    names = [entry.name for entry in found if entry.is_file(follow_symlinks=False)]
    folders = set[str]()
    if len(names) < len(found):
        folders = {entry.name for entry in found if entry.is_dir(follow_symlinks=False)}
        names += folders
    prefix, hidden = path + "/" if path else "", set(unlistable(names))
    needing_check = authority.policy.needing_check(authority.rules, authority.root, path, names)
    if len(needing_check) > most_questions:
        raise WouldBlock
    for name in needing_check:
        if not authority.can_read(prefix + name, directory=name in folders):
            hidden.add(name)
    if hidden:
        names = [name for name in names if name not in hidden]
    names.sort()
    return Listing(names[:limit], folders, len(names) > limit)
