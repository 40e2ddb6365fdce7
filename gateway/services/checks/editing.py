"""Turning an edit plan into the changes that it means. Nothing here writes."""

import re
from itertools import pairwise

import trio
from msgspec import UNSET

from gateway.services.checks import asp
from gateway.services.checks.material import Material
from gateway.services.checks.trees import MAX_BLOB_BYTES
from gateway.services.files.paths import is_clean
from gateway.services.files.writing import FileChange

MAX_FILES = 1000
MAX_BYTES = 256 << 20


class Unfit(Exception):
    """The plan cannot be applied. `reason` is ASP's word."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def apply_text_edits(content: bytes, edits: list[asp.TextEdit]) -> bytes:
    """All ranges refer to `content`, and count UTF-16 units."""
    try:
        lines = [
            line.encode("utf-16-le")
            for line in re.split(r"(?<=\n)|(?<=\r)(?!\n)", content.decode())
        ]
        starts = [0]
        for line in lines:
            starts.append(starts[-1] + len(line))

        def offset(position: asp.Position) -> int:
            if 2 * position.char > len(lines[position.line]):
                raise IndexError
            return starts[position.line] + 2 * position.char

        spans = sorted(
            ((offset(e.range.start), offset(e.range.end), e.new_text) for e in edits),
            key=lambda s: s[:2],
        )
        if any(start > end for start, end, _ in spans) or any(
            a[1] > b[0] for a, b in pairwise(spans)
        ):
            raise IndexError
        whole, at, pieces = b"".join(lines), 0, []
        for start, end, text in spans:
            pieces += [whole[at:start].decode("utf-16-le"), text]
            at = end
        return "".join([*pieces, whole[at:].decode("utf-16-le")]).encode()
    except (IndexError, UnicodeError):
        raise Unfit(
            "malformed", "a range overlaps another, splits a character or leaves the file"
        ) from None


async def resolve(
    edit: asp.WorkspaceEdit, scope: list[str], uploads: dict[str, bytes], material: Material
) -> tuple[list[asp.Change], list[FileChange]]:
    """The plan as a changeset over `material`, and as the writes that make it so."""
    if len(edit.document_changes) > MAX_FILES:
        raise Unfit("unsupported", f"a plan changes at most {MAX_FILES} files")
    changes, writes, tree = [], [], material.tree
    asked, size = set(scope), 0
    named = {path for step in edit.document_changes for path in (step.path, step.to or step.path)}
    await tree.identify(list(filter(is_clean, named)))
    for step in edit.document_changes:
        moves = step.kind in ("rename", "move")
        target = step.to or step.path
        for path in (step.path, target):
            if not is_clean(path) or asked.isdisjoint(_with_folders(path)):
                raise Unfit("malformed", "a path lies outside the scope that was asked for")
            material.caller.require_write(path)
            material.caller.require_read(path)  # A refusal tells of what the file holds.
        contents = bool(step.after) + bool(step.edits)
        allowed = {"create": (1,), "modify": (1,), "delete": (0,)}.get(step.kind, (0, 1))
        if (
            contents not in allowed
            or moves != bool(step.to)
            or (step.kind == "create" and step.edits)
        ):
            raise Unfit("malformed", f"the {step.kind} of {step.path} has the wrong fields")
        before = tree.blobs.get(step.path)
        expected = (
            asp.Precondition(True)
            if step.kind == "create"
            else asp.Precondition(expected_digest=before or "")
        )
        if step.precondition != expected or (
            target in tree.blobs and (moves or step.kind == "create")
        ):
            raise Unfit("precondition-failed", f"{target} is not as the plan expects")
        content = await _new_content(step, before, uploads, material)
        if (size := size + len(content or b"")) > MAX_BYTES:
            raise Unfit("unsupported", f"a plan writes at most {MAX_BYTES} bytes")
        await trio.lowlevel.checkpoint()
        digest = before and before.rpartition(":")[2]
        after = UNSET if content is None else material.supply(content)
        if step.kind == "rename" or step.kind == "move":
            assert before
            changes.append(asp.Change(target, "rename", before, after, step.path))
            writes += [
                FileChange(target, None, content, like=step.path),
                FileChange(step.path, digest, None),
            ]
        else:
            changes.append(asp.Change(target, step.kind, before or UNSET, after))
            writes.append(FileChange(target, digest, content))
    return changes, writes


def _with_folders(path: str) -> list[str]:
    """The root is the empty path."""
    names = path.split("/")
    return ["/".join(names[:end]) for end in range(len(names) + 1)]


async def _new_content(
    step: asp.DocumentChange, before: str | None, uploads: dict[str, bytes], material: Material
) -> bytes | None:
    if step.kind == "delete":
        return None
    source = uploads if step.after else await material.read([before or ""], MAX_BLOB_BYTES)
    content = source.get(step.after or before or "")
    if content is None:
        raise Unfit("missing-blob", f"the content for {step.path} is not there")
    if any(edit.range_basis != before for edit in step.edits or ()):
        raise Unfit("precondition-failed", f"an edit of {step.path} is based on other content")
    if step.edits:
        return await trio.to_thread.run_sync(apply_text_edits, content, step.edits)
    return content
