"""Exact text replacement. It works on bytes, so that all it does not name stays as it was."""

from collections.abc import Sequence

from gateway.core.errors import Refused

MAX_EDITED_BYTES = 16 << 20


def apply_edits(path: str, content: bytes, edits: Sequence[tuple[str, str]]) -> bytes:
    for number, (old_text, new_text) in enumerate(edits, 1):
        old = old_text.encode()
        at = content.find(old)
        which = f"the old text of edit {number}"
        if at < 0 and old.replace(b"\r\n", b"\n") in content.replace(b"\r\n", b"\n"):
            raise Refused(
                "line_endings_differ",
                f"{which} matches {path} except for its line endings (CRLF against LF)",
            )
        if at < 0:
            raise Refused("text_not_found", f"{which} is not in {path}")
        if content.find(old, at + 1) >= 0:
            raise Refused("text_not_unique", f"{which} is in {path} more than once")
        content = b"".join((content[:at], new_text.encode(), content[at + len(old) :]))
        if len(content) > MAX_EDITED_BYTES:
            raise Refused("file_too_large", f"{path} would be over {MAX_EDITED_BYTES} bytes")
    return content
