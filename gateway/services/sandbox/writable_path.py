"""The part of the PATH that leads through places where agents can write."""

import os

from gateway.services.sandbox import host_secrets, interpreters
from gateway.services.sandbox.host_view import MAX_LINKS_FOLLOWED, HostView
from gateway.system import toolchains
from gateway.system.system_mounts import is_system


def show(view: HostView, entries: list[str], main_checkout: str | None) -> None:
    """Make the programs of those `entries` work, as far as no agent chose where they lead."""
    # What this sandbox is about to be given counts too, so that its symlinks are recorded in time.
    writable = [*view.checkouts, *view.settings.writable.given(), *view.shared]
    links: list[str] = []
    for entry in entries:
        if not os.path.isdir(entry) or view.is_closed(os.path.realpath(entry)):
            continue
        if not any(map(view.is_in_checkout, toolchains.spellings(entry))):
            if view.settings.writable.holding(entry) and view.follow(entry):
                for part in toolchains.installation(entry, view.home):
                    view.show_tool(part)
            links += toolchains.passed_over(entry, writable) if view.has(entry) else []
        elif not view.has(entry) and not (
            main_checkout and interpreters.show_environment(view, f"{entry}/any", main_checkout)
        ):
            view.tell_missing(entry, "agents can write it, though it is on the PATH")
    for link in links[:MAX_LINKS_FOLLOWED]:
        if os.path.isfile(link) and os.access(link, os.X_OK):
            _show_linked_program(view, link)


def _show_linked_program(view: HostView, link: str) -> None:
    real = view.follow(link, quietly=True)
    if real and not host_secrets.is_secret(view.settings.policy, real):
        if not view.is_in_checkout(real) and not is_system(real):
            for part in toolchains.beside(real, view.home):
                view.show_tool(part)
        if not view.has(link) and not view.is_closed(real):
            view.show(link, real)
    interpreters.show_recognised(view, link)
