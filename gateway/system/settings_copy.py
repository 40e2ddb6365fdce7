"""A sandbox's own copy of one of the user's settings files, which takes in the user's changes."""

import json
import os
import stat
from contextlib import suppress
from typing import NamedTuple

from gateway.system import nofollow

MAX_BYTES = 64 << 20
# Claude Code keeps a Console login among its settings. The sandbox gets it as a variable.
API_KEY = "primaryApiKey"
# It also notes there, by their last 20 characters, which keys its user has agreed to use.
_ANSWERS, _ANSWERED_BY = "customApiKeyResponses", 20
PLACEHOLDER_END = "-hidden-by-gatewayd-"  # So that one answer holds for every placeholder.
_ABSENT = object()


class Copy(NamedTuple):
    """A settings file of the user's and a sandbox's copy of it, by their real paths."""

    users: str
    own: str
    base: str  # The user's file as it last was, where no sandbox can write.
    key_answer: str | None = None  # From `answer_about`, where a placeholder stands for the key.


def refresh(copy: Copy) -> None:
    """Merge the user's changes into the copy, in place since it may be mounted. It blocks."""
    users, base = nofollow.read(copy.users, MAX_BYTES), nofollow.read(copy.base, MAX_BYTES)
    if users is None:
        if base is not None and not os.path.lexists(copy.users):
            nofollow.remove(copy.own)
            nofollow.remove(copy.base)
        return
    users = _without_login(users)
    own = nofollow.read(copy.own, MAX_BYTES)
    if copy.key_answer is not None:
        users = _answering_for_placeholder(users, copy.key_answer)
    if users == base and own:
        return
    if own is None or not os.access(copy.own, os.W_OK):
        nofollow.remove(copy.own)
    content = users if not own or own == base else merged(base or b"{}", users, own)
    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    with nofollow.parent_of(copy.own, create=True) as (folder, name):
        fd = os.open(name, flags, 0o600, dir_fd=folder)
    with open(fd, "wb") as file:
        os.fchmod(fd, 0o600 | os.lstat(copy.users).st_mode & stat.S_IXUSR)  # Git compares it.
        file.write(content)
        file.truncate()
    nofollow.write(copy.base, users, 0o600)


def api_key_in(content: bytes) -> str | None:
    with suppress(ValueError, RecursionError, AttributeError):
        if API_KEY.encode() in content and isinstance(key := json.loads(content).get(API_KEY), str):
            return key
    return None


def _without_login(content: bytes) -> bytes:
    if api_key_in(content) is None:
        return content
    return json.dumps({k: v for k, v in json.loads(content).items() if k != API_KEY}).encode()


def answer_about(key: str, content: bytes) -> str:
    """The user's answer when Claude Code asked about `key`: `approved`, `rejected` or empty."""
    with suppress(ValueError, RecursionError, AttributeError, TypeError):
        answers = json.loads(content).get(_ANSWERS, {})
        for answer in ("approved", "rejected"):
            if key[-_ANSWERED_BY:] in answers.get(answer, ()):
                return answer
    return ""


def _answering_for_placeholder(content: bytes, answer: str) -> bytes:
    """The settings with `answer` given for the placeholder, and without the ends of real keys."""
    answers = {
        each: [PLACEHOLDER_END] if each == answer else [] for each in ("approved", "rejected")
    }
    with suppress(ValueError, RecursionError, TypeError):
        if _ANSWERS in (settings := json.loads(content)):
            return json.dumps(settings | {_ANSWERS: answers}).encode()
    return content


def merged(base: bytes, users: bytes, own: bytes) -> bytes:
    """A three-way merge of JSON, in which the sandbox's changes stay where the user made none.

    In a conflict, and for what is not JSON, the user's version wins.
    """
    try:
        return json.dumps(_merge(*map(json.loads, (base, users, own))), indent=2).encode()
    except (ValueError, RecursionError):
        return users


def _merge(base: object, users: object, own: object) -> object:
    if users == base:
        return own
    if not isinstance(users, dict) or not isinstance(own, dict):
        return users
    old = base if isinstance(base, dict) else {}
    values = {
        key: _merge(*(side.get(key, _ABSENT) for side in (old, users, own))) for key in own | users
    }
    return {key: value for key, value in values.items() if value is not _ABSENT}
