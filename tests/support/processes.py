"""Questions about processes that may end, and be reaped, between any two looks."""

from contextlib import suppress

import psutil


def descendants_named(pid, name):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name() == name:
                found.append(process.pid)
    return found


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def marked_with(word):
    """The live processes that have `word` on their command line."""
    found = psutil.process_iter(["cmdline"])
    return [p.pid for p in found if word in (p.info["cmdline"] or ()) and is_alive(p.pid)]
