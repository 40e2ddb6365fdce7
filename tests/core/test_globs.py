import random
from fnmatch import fnmatchcase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.config import Protected
from gateway.core.errors import Invalid
from gateway.core.globs import Globs, quick_test

paths = st.lists(st.sampled_from(["a", "b", ".a", "a.py", "é b"]), min_size=1, max_size=4)
segments = st.lists(st.sampled_from(["a", "b", "*", "**", "?", "*.py"]), min_size=1, max_size=3)
patterns = st.lists(segments.filter(lambda s: s[-2:] != ["**", "*"]), max_size=3)


def matches(pattern, path):
    """The dialect, spelled out."""
    if not pattern or not path:
        return not pattern and not path
    if pattern == ["**"]:
        return True
    if pattern[0] == "**":
        return any(matches(pattern[1:], path[skip:]) for skip in range(len(path)))
    return fnmatchcase(path[0], pattern[0]) and matches(pattern[1:], path[1:])


def any_matches(patterns, path):
    plain = [[*p, "**"] for p in patterns if set(p) <= {"a", "b"}]
    return any(matches(pattern, path) for pattern in patterns + plain)


@settings(max_examples=300)
@given(patterns, patterns, st.lists(paths, min_size=4, max_size=8))
def test_globs_agree_with_a_plain_model_and_lead_to_all_they_cover(includes, excludes, samples):
    globs = Globs((*("!" + "/".join(p) for p in excludes), *map("/".join, includes)))
    for path in samples:
        covered = any_matches(includes, path) and not any_matches(excludes, path)
        assert globs.covers("/".join(path)) == covered
        if covered:
            assert all(globs.reaches("/".join(path[:end])) for end in range(len(path)))


def test_spellings():
    choice = Globs(("{src/lib,docs}",))
    assert choice.covers("src/lib/a.py") and choice.covers("docs/a.md")
    assert choice.reaches("src") and not choice.reaches("src/bin")
    assert choice.subtrees() == ["src/lib", "docs"]
    assert Globs(("./src/",)).covers("src/a/b")
    assert Globs((r"app/\[id\]/**",)).covers("app/[id]/page.tsx")
    assert Globs(("src/*.py",)).subtrees() is None
    for path in ("src2/a", "SRC/a", "src\n"):
        assert not Globs(("src",)).covers(path)


@pytest.mark.parametrize(
    "pattern", ["", "!", "/etc", "../a", "{..,a}/b", "*a" * 7, "a" * 1025, "{a,b}" * 20]
)
def test_a_bad_glob_is_refused(pattern):
    with pytest.raises(Invalid, match="glob"):
        Globs((pattern,))


@given(
    st.lists(st.text("abK.*?[]/é", min_size=1, max_size=6), min_size=1, max_size=3),
    st.lists(st.text("abkK.\u212aéÉ", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_the_quick_test_never_hides_a_match(patterns, segments):
    try:
        globs = Globs(tuple(patterns), ignore_case=True)
    except Invalid:
        return
    path = "/".join(segments)
    if globs.covers(path) or globs.covers(path + "/"):
        assert quick_test(globs)(path)


def test_the_quick_test_passes_whatever_a_glob_matches():
    chance = random.Random(1)
    pieces = ["a", "K", ".k", "*", "?", "/", "**/", "./", "[ak]", "[!a]", "{a,k/a}", "\\a", "é"]
    letters = ["a", "A", "k", "\N{KELVIN SIGN}", ".k", "/a", "É"]
    paths = {"".join(chance.choices(letters, k=chance.randint(1, 4))) for _ in range(400)}
    matched = 0
    for _ in range(200):
        pattern = "".join(chance.choices(pieces, k=chance.randint(1, 3)))
        if not pattern.startswith("/") and ".." not in pattern:
            globs = Globs((pattern,), ignore_case=True)
            covered = list(filter(globs.covers, paths))
            assert all(map(quick_test(globs), covered)), pattern
            matched += len(covered)
    assert matched > 1000
    assert not quick_test(Globs(Protected().secrets))("src/main.py")


def test_a_range_that_ends_in_a_class_is_refused():
    with pytest.raises(Invalid, match="cannot be used"):
        Globs(["[a-[:alpha:][:digit:]]"]).covers("a")
