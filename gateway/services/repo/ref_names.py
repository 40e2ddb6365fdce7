"""The check that a new branch or tag does not take over the meaning of another name."""

import re
from collections.abc import Callable

# Where Git looks for a short name, in order.
_FULL_FORMS = (
    "refs/{}",
    "refs/tags/{}",
    "refs/heads/{}",
    "refs/remotes/{}",
    "refs/remotes/{}/HEAD",
)
_SPECIAL_NAME = re.compile(r"-.*|@|([A-Z_]*_)?HEAD|[0-9a-f]{40,64}|refs/.*")


def mistaken_for(ref: str, exists: Callable[[str], bool]) -> str | None:
    """The name that the branch or tag `ref` could be mistaken for, if any.

    A tag called `main` would be what the user's `git merge main` takes.
    """
    short = ref.split("/", 2)[2]
    if _SPECIAL_NAME.fullmatch(short):
        return "one of Git's own"
    forms = [form.format(short) for form in _FULL_FORMS]
    return next(filter(exists, forms[forms.index(ref) + 1 :]), None)
