import random

from gateway.core.config import Protected
from gateway.core.globs import Globs
from gateway.services.sandbox.protection import could_match


def test_the_quick_test_passes_whatever_a_glob_matches():
    chance = random.Random(1)
    pieces = ["a", "K", ".k", "*", "?", "/", "**/", "./", "[ak]", "[!a]", "{a,k/a}", "\\a", "é"]
    letters = ["a", "A", "k", "\N{KELVIN SIGN}", ".k", "/a", "É"]
    paths = {"".join(chance.choices(letters, k=chance.randint(1, 4))) for _ in range(400)}
    matched = 0
    for _ in range(200):
        pattern = "".join(chance.choices(pieces, k=chance.randint(1, 3)))
        if not pattern.startswith("/") and ".." not in pattern:
            covered = list(filter(Globs((pattern,), ignore_case=True).covers, paths))
            assert all(map(could_match([pattern]), covered)), pattern
            matched += len(covered)
    assert matched > 1000
    assert not could_match(Protected().secrets)("src/main.py")
