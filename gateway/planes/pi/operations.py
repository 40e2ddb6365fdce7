"""The six file operations."""

import codecs
import stat
import time
from dataclasses import dataclass

from msgspec import UNSET

from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.errors import Refused
from gateway.core.methods import Effect, MethodTable
from gateway.planes.pi import wire
from gateway.services.files import reads
from gateway.services.files.paths import parse_path
from gateway.services.files.search import Searcher
from gateway.services.files.writes import Writer
from gateway.system.reasons import Reason

SLOW = frozenset({"fs.search", "fs.write", "fs.edit"})  # Each always gets a task of its own.
_YEAR_10000 = 253_402_300_800
_MAX_SAFE_INTEGER = 2**53 - 1  # A sparse file can be longer than JavaScript can count.


@dataclass(slots=True)
class Context:
    """What a file operation works with."""

    authority: Authority
    searcher: Searcher
    writer: Writer
    max_response_bytes: int
    may_wait: bool


OPERATIONS: MethodTable[Context] = MethodTable()


@OPERATIONS.add("fs.list", Action.FILES_READ, Effect.READS)
async def fs_list(context: Context, params: wire.ListRequest) -> wire.ListResult:
    path = parse_path(params.path)
    listing = await reads.list_directory(
        context.authority, path, params.max_entries, may_wait=context.may_wait
    )
    folders, entry = listing.folders, wire.Entry
    entries = [entry(name, "directory" if name in folders else "file") for name in listing.names]
    return wire.ListResult(entries, listing.truncated)


@OPERATIONS.add("fs.stat", Action.FILES_READ, Effect.READS)
async def fs_stat(context: Context, params: wire.StatRequest) -> wire.StatResult:
    found = reads.stat_path(context.authority, parse_path(params.path))
    size = min(found.st_size, _MAX_SAFE_INTEGER)
    result = wire.StatResult("directory" if stat.S_ISDIR(found.st_mode) else "file", size)
    seconds, millis = divmod(found.st_mtime_ns // 1_000_000, 1000)
    if 0 <= seconds < _YEAR_10000:
        result.modified_at = time.strftime(f"%Y-%m-%dT%H:%M:%S.{millis:03}Z", time.gmtime(seconds))
    return result


@OPERATIONS.add("fs.read", Action.FILES_READ, Effect.READS)
async def fs_read(context: Context, params: wire.ReadRequest) -> wire.ReadResult:
    limit = min(params.max_bytes, context.max_response_bytes)
    page = await reads.read_page(
        context.authority, parse_path(params.path), params.offset, limit, may_wait=context.may_wait
    )
    return wire.ReadResult(*page)


@OPERATIONS.add("fs.search", Action.FILES_READ, Effect.READS)
async def fs_search(context: Context, params: wire.SearchRequest) -> wire.SearchResult:
    found = await context.searcher.search(
        context.authority, parse_path(params.path), params.query, params.max_results
    )
    return wire.SearchResult([wire.Match(*match) for match in found.matches], found.truncated)


@OPERATIONS.add("fs.write", Action.FILES_WRITE, Effect.CHANGES)
async def fs_write(context: Context, params: wire.WriteRequest) -> wire.WriteResult:
    written = await context.writer.write(
        context.authority,
        parse_path(params.path, file=True),
        params.content,
        create=params.create,
        overwrite=params.overwrite,
        expected_digest=None if params.expected_digest is UNSET else params.expected_digest,
    )
    return wire.WriteResult(*written)


@OPERATIONS.add("fs.edit", Action.FILES_WRITE, Effect.CHANGES)
async def fs_edit(context: Context, params: wire.EditRequest) -> wire.EditResult:
    written = await context.writer.edit(
        context.authority,
        parse_path(params.path, file=True),
        [(edit.old_text, edit.new_text) for edit in params.edits],
        None if params.expected_digest is UNSET else params.expected_digest,
    )
    return wire.EditResult(len(params.edits), written.digest)


def shorten(data: object, share: float) -> object:
    """About `share` of a result that was too long for the frame, and always less than before."""
    match data:
        case wire.ReadResult():
            kept = data.content.encode()[: int(data.bytes_read * share)]
            text, size = codecs.utf_8_decode(kept, "strict", False)
            if size:
                return wire.ReadResult(text, size, False)
        case wire.ListResult() if data.entries:
            return wire.ListResult(data.entries[: int(len(data.entries) * share)], True)
        case wire.SearchResult() if data.matches:
            return wire.SearchResult(data.matches[: int(len(data.matches) * share)], True)
    raise Refused(Reason.RESPONSE_TOO_LARGE, "no result fits within maxResponseBytes")
