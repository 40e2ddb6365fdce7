"""The one glob dialect of grants, protected paths and providers.

A pattern matches a whole relative path. `*` and `?` stay inside a segment, `**` spans any number,
`{a,b}` is a choice, and dotfiles match. A path needs one pattern and no `!` pattern, in any order.
"""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache

import bracex
from wcmatch import glob

from gateway.core.errors import invalid_params

_FLAGS = glob.GLOBSTAR | glob.DOTGLOB
_MAGIC = re.compile(r"[*?\[{\\]")
MAX_PATTERNS = 256
MAX_PATTERN_LENGTH = 1024
MAX_WILDCARDS = 6  # Matching can take (length of the path) ** (wildcards) steps.


class _Matcher:
    """A list of patterns, compiled. Calling it says whether any matches a path."""

    def __init__(self, patterns: Iterable[str], flags: int) -> None:
        names: list[str] = []
        paths: list[str] = []
        trees: list[str] = []
        for pattern in patterns:
            # Most protected patterns are `**/NAME`, and a name is much quicker to match.
            name = pattern.removeprefix("**/")
            if _is_tree(pattern):
                trees.append(pattern)
            elif name != pattern and "/" not in name:
                names.append(name)
            else:
                paths.append(pattern)
        self._names, self._paths = _compile(names, flags), _compile(paths + trees, flags)
        self._trees = _compile(trees, flags)

    def __call__(self, path: str) -> bool:
        if path.endswith("/"):
            return bool(self._trees and self._trees.fullmatch(path))
        if self._names and self._names.fullmatch(path.rpartition("/")[2]):
            return True
        return bool(self._paths and self._paths.fullmatch(path))


def _compile(patterns: list[str], flags: int) -> re.Pattern[str] | None:
    try:
        regexes, _ = glob.translate(patterns, flags=flags, limit=0)
        return re.compile("|".join(regexes)) if regexes else None
    except re.error as error:
        raise invalid_params(f"the globs cannot be used: {error}") from None


class Globs:
    """A set of paths, given by patterns that include and `!` patterns that exclude."""

    def __init__(self, patterns: tuple[str, ...], *, ignore_case: bool = False) -> None:
        self.patterns = patterns
        self._includes = _expand(p for p in patterns if not p.startswith("!"))
        self._excludes = _expand(p[1:] for p in patterns if p.startswith("!"))
        self.everything = "**" in self._includes and not self._excludes
        flags = _FLAGS | (glob.IGNORECASE if ignore_case else 0)
        self._included = _Matcher(_with_contents(self._includes), flags)
        self._excluded = _Matcher(_with_contents(self._excludes), flags)
        self._leading = _Matcher(_ancestors(self._includes), flags)
        # Whatever is covered holds one of these words. Only `quick_test` uses them.
        words = {_longest_literal(pattern) for pattern in self._includes}
        self.words = {word for word in words if not any(part in word for part in words - {word})}

    def covers(self, path: str) -> bool:
        """A path that ends in `/` is a directory, and only `DIRECTORY/**` covers that."""
        if self.everything:
            return True
        return self._included(path) and not self._excluded(path)

    def reaches(self, directory: str) -> bool:
        """Whether anything under `directory` could be covered. The root is the empty path."""
        if self.everything or not directory:
            return bool(self._includes)
        inside = directory + "/"
        return (self._leading(directory) or self._included(inside)) and not self._excluded(inside)

    def deciding(self, path: str) -> str | None:
        """The first pattern that matches `path`, exclusions first."""
        for pattern in sorted(self.patterns, key=lambda p: not p.startswith("!")):
            if Globs((pattern.removeprefix("!"),), ignore_case=True).covers(path):
                return pattern
        return None

    def subtrees(self) -> list[str] | None:
        """The paths that these globs cover whole, or None if no list of paths says the same."""
        trees = [p.removesuffix("**").rstrip("/") if _is_tree(p) else p for p in self._includes]
        if self._excludes or any(_MAGIC.search(tree) for tree in trees):
            return None
        return trees


def quick_test(*lists: Globs) -> Callable[[str], bool]:
    """A test that passes every path which one of `lists` covers, and few others.

    It is the one filter in front of the protected paths. Without it a listing of 1,000 entries
    takes 2.8 times as long.
    """
    words = sorted({word for globs in lists for word in globs.words})
    return lambda path: not path.isascii() or any(map(path.lower().__contains__, words))


@lru_cache(maxsize=256)
def compiled(patterns: tuple[str, ...], *, ignore_case: bool = False) -> Globs:
    return Globs(patterns, ignore_case=ignore_case)


def _longest_literal(pattern: str) -> str:
    """In lower case, and within one segment. Empty when nothing can be said."""
    plain = re.split(r"[\[\\]", pattern)[0]  # What follows a class or an escape is not looked at.
    return max(re.split(r"[*?/]|[^\x00-\x7f]", plain), key=len).lower()


def _is_tree(pattern: str) -> bool:
    return pattern == "**" or pattern.endswith("/**")


def _expand(patterns: Iterable[str]) -> list[str]:
    """Choices go first, because one may hold a `/`."""
    too_many = invalid_params(f"more than {MAX_PATTERNS} globs, counting each choice")
    expanded: list[str] = []
    for pattern in patterns:
        try:
            choices = bracex.expand(_normalize(pattern), keep_escapes=True, limit=MAX_PATTERNS)
        except (bracex.ExpansionLimitException, RecursionError):
            raise too_many from None
        expanded += map(_normalize, choices)
        if len(expanded) > MAX_PATTERNS:
            raise too_many
    return expanded


def _normalize(pattern: str) -> str:
    if not pattern or pattern.startswith("/") or ".." in pattern.split("/"):
        raise invalid_params(f"the glob {pattern!r} must be relative to the root, without `..`")
    if len(pattern) > MAX_PATTERN_LENGTH or len(re.findall(r"\*+", pattern)) > MAX_WILDCARDS:
        raise invalid_params(
            f"a glob has over {MAX_PATTERN_LENGTH} characters or {MAX_WILDCARDS} wildcards"
        )
    segments = [s for s in pattern.split("/") if s not in ("", ".")]
    if segments[-2:] == ["**", "*"]:
        segments.pop()
    elif not segments or (pattern.endswith("/") and segments[-1] != "**"):
        segments.append("**")
    return "/".join(segments)


def _with_contents(patterns: list[str]) -> list[str]:
    """A plain path stands for all that is under it too."""
    return patterns + [f"{p}/**" for p in patterns if not _MAGIC.search(p)]


def _ancestors(patterns: list[str]) -> set[str]:
    found = set()
    for pattern in patterns:
        segments = pattern.split("/")
        found |= {"/".join(segments[:end]) for end in range(1, len(segments))}
    return found
