"""Git's index as a set of rows: listing it, and giving some paths other rows.

A row is `TAG MODE ID STAGE\\tPATH`, with the tags of `git ls-files -v`, and N for `git add -N`.
Both scripts work on `$GIT_INDEX_FILE`, and take the id of the empty tree as their first argument.
"""

import os
from collections.abc import Iterable
from pathlib import Path

MAX_INDEX_BYTES = 1 << 30
_MAX_SEARCHES = 16
MAX_NAMED_PATHS = 256  # Above this it is quicker to refresh the whole index.
GITLINK = b"160000"
Rows = set[bytes]
# Only an index of version 3 or 4 can hold entries that are merely intended.
LIST = """
git ls-files --stage -v -z
if [ -f "$GIT_INDEX_FILE" ] && [ "$(od -An -tu1 -j7 -N1 "$GIT_INDEX_FILE")" -gt 2 ]; then
    printf '\\0\\0'
    git diff-index --cached --name-only -z --ita-invisible-in-index "$1"
fi"""
APPLY = """
given() { test -s "$GIT_INDEX_FILE.$1"; }
git update-index --no-split-index -z --index-info
for flag in skip-worktree assume-unchanged; do
    if given $flag; then git update-index -z --$flag --stdin <"$GIT_INDEX_FILE.$flag"; fi
done
if given intended; then
    git add -N -f --pathspec-file-nul --pathspec-from-file="$GIT_INDEX_FILE.intended" || true
fi
if given fresh; then
    git add --refresh --pathspec-file-nul --pathspec-from-file="$GIT_INDEX_FILE.fresh" || true
elif [ "$2" = all ]; then
    git update-index -q --unmerged --ignore-missing --ignore-submodules --refresh >&2 || true
fi"""


def path_of(row: bytes) -> bytes:
    return row[row.index(b"\t") + 1 :]


def mode_of(row: bytes) -> bytes:
    return row[2:8]


def object_of(row: bytes) -> str:
    return row.split(b" ", 3)[2].decode()


def rows_at(rows: Iterable[bytes], paths: set[bytes]) -> Rows:
    return {row for row in rows if row[row.index(b"\t") + 1 :] in paths} if paths else set()


def parse(listing: bytes) -> Rows:
    """Parse the output of the `LIST` script."""
    staged, has_intended, real = listing.partition(b"\0\0")
    rows = set(filter(None, staged.split(b"\0")))
    if has_intended:
        present = set(real.split(b"\0"))
        rows = {row if path_of(row) in present else b"N" + row[1:] for row in rows}
    return rows


def prepare_apply(
    index: Path, top: str, paths: set[bytes], rows: Rows, id_length: int, *, refresh: bool
) -> bytes:
    """Write the lists that `APPLY` reads beside `index`, and return its input. It blocks."""
    intended = {path_of(row) for row in rows if row[:1] == b"N"}
    fresh = [path_of(row) for row in rows if row[:1] == b"H" and mode_of(row) != GITLINK]
    lists = {
        "skip-worktree": [path_of(row) for row in rows if row[:1] in b"Ss"],
        "assume-unchanged": [path_of(row) for row in rows if row[:1] in b"hs"],
        "intended": [path for path in intended if _is_file_or_link(f"{top}/{os.fsdecode(path)}")],
        "fresh": fresh if refresh and len(paths) <= MAX_NAMED_PATHS else [],
    }
    for name, listed in lists.items():
        index.with_suffix(f".{name}").write_bytes(b"".join(path + b"\0" for path in listed))
    # A merged entry replaces what is there. Git removes quickest from the end.
    to_remove = paths - {path_of(row) for row in rows if row[:1] not in b"MmN"}
    lines = [b"0 %b\t%b\0" % (b"0" * id_length, path) for path in sorted(to_remove, reverse=True)]
    entries = sorted((path_of(row), row[2:]) for row in rows if row[:1] != b"N")
    return b"".join([*lines, *(entry + b"\0" for _, entry in entries)])


def _is_file_or_link(path: str) -> bool:
    return os.path.islink(path) or os.path.isfile(path)


class TrackedPaths:
    """The paths in a listing of the index that lie under `prefix`, as a set without the prefix.

    Most checkpoints ask only about a `.env` or two. Searching the listing for those takes a
    fiftieth of the time that parsing it does.
    """

    def __init__(self, listing: bytes, prefix: bytes) -> None:
        self._listing, self._prefix = listing, prefix
        self._searches_left = _MAX_SEARCHES
        self._paths: set[bytes] | None = None

    def __contains__(self, path: object) -> bool:
        assert isinstance(path, bytes)
        if self._paths is None:
            self._searches_left -= 1
            if self._searches_left >= 0 and self._prefix + path + b"\0" not in self._listing:
                return False
            self._paths = set(map(path_of, parse(self._listing)))
        return self._prefix + path in self._paths
