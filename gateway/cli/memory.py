"""`gatewayd memory`: storing, finding, forgetting, exporting and importing memories."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from gateway.cli.arguments import Parameter
from gateway.cli.first_use import on_first_use
from gateway.cli.options import Json, Workspace
from gateway.cli.output import complain, print_json, say, working
from gateway.client import AdminClient, ClientError, MemoryClient
from gateway.core.errors import invalid_params
from gateway.services.memory.maintenance import Line, read_lines
from gateway.services.memory.model import Kind, Mode

Kinds = Annotated[tuple[Kind, ...], Parameter(help="Only this kind. Repeatable.")]
Budget = Annotated[int, Parameter(help="The most tokens to print.")]
Author = Annotated[
    str | None, Parameter(help="All the memories that this grant wrote. Needs `--generation`.")
]
Generation = Annotated[int | None, Parameter(help="Which generation of `--grant` wrote them.")]
_BATCH_BYTES = 16 << 20


def _call(workspace: str, method: str, **params: Any) -> Any:
    """Call an admin method if its name starts with `memory.`, and otherwise an ee method."""
    try:
        msgspec.json.encode(params)
    except UnicodeEncodeError:
        raise invalid_params("an argument is not UTF-8; convert it to UTF-8") from None
    admin = AdminClient(workspace)
    if method.startswith("memory."):
        return on_first_use(workspace, lambda: admin.call_here(method, params, object))
    return MemoryClient(on_first_use(workspace, admin.access).ee, "cli").call(method, **params)


def _call_with_model(workspace: str, method: str, **params: Any) -> Any:
    """Call a method that ranks by meaning, and again if the embedding model was still loading.

    That gives a daemon that has just started a moment to load the model.
    """
    found = _call(workspace, method, **params)
    if found["mode"] != params.get("mode", "hybrid") and found["embeddings"] != "off":
        with suppress(ClientError):  # A daemon of an earlier release does not know the method.
            with working("loading the embedding model"):
                is_ready = _call(workspace, "memory.warm_up")
            if is_ready:
                return _call(workspace, method, **params)
    return found


def _absolute(path: str, workspace: str) -> str:
    return os.path.join(os.path.realpath(workspace), path)


def _print_memories(memories: list[dict[str, Any]]) -> None:
    for memory in memories:
        about = "".join(
            f"  {a['path']}{' (stale)' if a['stale'] else ''}" for a in memory["anchors"]
        )
        say("{id}  {kind}  {grant}  {createdAt:.10}".format_map(memory) + about)
        say("    " + "\n    ".join(memory["content"].splitlines()))


def _print_pack(pack: dict[str, Any], *, json: bool) -> None:
    if json:
        print_json(pack)
    elif pack["text"]:
        say(pack["text"].rstrip("\n"))
    elif pack["truncated"]:
        complain("what was found does not fit into `--max-tokens`")
    else:
        complain("no memory is about that")


def remember(
    text: str,
    /,
    *,
    kind: Kind = "fact",
    tag: tuple[str, ...] = (),
    anchor: tuple[str, ...] = (),
    supersedes: str | None = None,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Store a memory, and print its id.

    Args:
        text: What to remember.
        kind: The kind of memory. By default `fact`. A `rule` reaches every agent by its next turn.
        tag: A label. Repeatable.
        anchor: A file or folder that it is about, as `PATH` or `PATH::SYMBOL`. Repeatable.
        supersedes: The id of a memory that this one replaces.
    """
    if kind == "journal":
        if anchor or supersedes:
            raise invalid_params("a journal entry has no anchors, and supersedes nothing")
        stored = _call(workspace, "write_journal", text=text, tags=tag)
    else:
        places = [given.partition("::") for given in anchor]
        anchors = [{"path": _absolute(p, workspace), "symbol": s or None} for p, _, s in places]
        stored = _call(
            workspace,
            "write",
            content=text,
            kind=kind,
            tags=tag,
            anchors=anchors,
            supersedes=supersedes,
        )
    for path in stored.get("missingAnchors", ()):
        complain(f"it is stored, but its anchor {path} names no file or folder")
    if json:
        print_json(stored)
    else:
        print(stored["id"])


def search(
    *query: str,
    limit: int = 10,
    kind: Kinds = (),
    tag: tuple[str, ...] = (),
    mode: Mode = "hybrid",
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Find memories by their words and their meaning.

    Args:
        query: The words to search for.
        limit: The most memories to print.
        tag: Only the memories with this tag. Repeatable.
        mode: How to rank them. By default `hybrid`, which is by both words and meaning.
    """
    found = _call_with_model(
        workspace, "search", query=" ".join(query), limit=limit, kinds=kind, tags=tag, mode=mode
    )
    if json:
        print_json(found)
        return
    _print_memories(found["results"])
    if not found["results"]:
        complain("no memory is about that")
    if found["mode"] != mode:
        complain(f"searched by words only: the embedding model is {found['embeddings']}")


def recall(
    *path: str,
    symbol: tuple[str, ...] = (),
    max_tokens: Budget = 800,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Print the memories anchored at these paths, at a folder above them, or at a symbol.

    Args:
        path: The files or folders to recall memories about.
        symbol: Also the memories that are anchored at this symbol. Repeatable.
    """
    paths = [_absolute(given, workspace) for given in path]
    _print_pack(
        _call(workspace, "recall", paths=paths, symbols=symbol, maxTokens=max_tokens), json=json
    )


def context(
    task: str,
    /,
    *,
    path: tuple[str, ...] = (),
    max_tokens: Budget = 2000,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Print the memories that are most useful for a task.

    Args:
        task: The task, in words.
        path: A file or folder that the task touches. Repeatable.
    """
    paths = [_absolute(given, workspace) for given in path]
    _print_pack(
        _call_with_model(workspace, "context", task=task, paths=paths, maxTokens=max_tokens),
        json=json,
    )


def list_all(
    *,
    limit: int = 50,
    kind: Kinds = (),
    forgotten: bool = False,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """List the newest memories or, with `--forgotten`, those that can be restored.

    Args:
        limit: The most memories to print.
        forgotten: List the forgotten memories instead.
    """
    found = _call(workspace, "memory.list", limit=limit, kinds=kind, forgotten=forgotten)
    if json:
        print_json(found)
    else:
        _print_memories(found)


def _mark(
    ids: tuple[str, ...],
    grant: str | None,
    generation: int | None,
    workspace: str,
    json: bool,
    done: str,
) -> None:
    if (grant is None) != (generation is None) or not (ids or grant):
        raise invalid_params("give memory ids, or `--grant NAME --generation N`")
    author = (grant, generation) if grant else None
    count = _call(workspace, "memory.mark", ids=ids, author=author, forget=done == "forgotten")
    if json:
        print_json({done: count})
    else:
        print(f"{count} {done}")


def forget(
    *id: str,
    grant: Author = None,
    generation: Generation = None,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Take memories out of all results. `restore` brings them back.

    Args:
        id: The ids of the memories.
    """
    _mark(id, grant, generation, workspace, json, "forgotten")


def restore(
    *id: str,
    grant: Author = None,
    generation: Generation = None,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Bring back memories that were forgotten, withdrawn by `revoke --forget`, or superseded.

    Args:
        id: The ids of the memories.
    """
    _mark(id, grant, generation, workspace, json, "restored")


def export(*, workspace: Workspace = ".") -> None:
    """Print every memory as JSON Lines."""
    after = 0
    while True:
        records, after = _call(workspace, "memory.export", after=after)
        if not records:
            return
        for record in records:
            print_json(record)


def import_(
    file: Annotated[str, Parameter(may_start_with_dash=True)] = "-",
    /,
    *,
    workspace: Workspace = ".",
    json: Json = False,
) -> None:
    """Add the memories in a JSON Lines file. Those that are known already are skipped.

    Args:
        file: The file, as `export` prints it. By default `-`, which is standard input.
    """
    try:
        with open(sys.stdin.fileno() if file == "-" else file, encoding="utf-8-sig") as text:
            lines = read_lines(text)
    except UnicodeDecodeError:
        raise invalid_params(f"{file} is not UTF-8; save it as UTF-8") from None
    added = sum(_call(workspace, "memory.import", lines=batch) for batch in _batches(lines))
    known = len(lines) - added
    if json:
        print_json({"imported": added, "known": known})
    else:
        print(f"{added} imported, {known} known already")


def _batches(lines: dict[int, Line]) -> Iterator[dict[int, Line]]:
    batch, size = dict[int, Line](), 0
    for number, line in lines.items():
        batch[number] = line
        size += len(msgspec.json.encode(line))
        if size > _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch
