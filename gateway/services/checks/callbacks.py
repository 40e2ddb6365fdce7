"""The methods that a provider may call on the host. The core authorizes and logs each call."""

import os
import re
from collections import OrderedDict, deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import trio
from msgspec import UNSET

from gateway.core.authority import Authority
from gateway.core.config import Action
from gateway.core.dispatcher import Call, Dispatcher
from gateway.core.errors import Denied, GatewayError, Invalid, Rule, Unavailable, invalid_params
from gateway.core.globs import Globs, compiled
from gateway.core.grants import Grant
from gateway.core.methods import Effect, MethodTable
from gateway.services.checks import asp
from gateway.services.checks.check_input import CheckInput
from gateway.services.checks.sanitize import Failure, sanitize_diagnostic, sanitize_text
from gateway.services.checks.trees import MAX_BLOB_BYTES, GitTree, Tree
from gateway.system.peers import Peer
from gateway.system.reasons import Reason

MAX_BYTES_PER_REQUEST = 256 << 20
MAX_BYTES_PER_CALLBACK = 16 << 20
_KEPT_MESSAGES, _KEPT_FILES, _KEPT_DIAGNOSTICS = 20, 100, 100
_MAX_GLOBS = 64


def provider_globs(patterns: list[str]) -> Globs:
    """A provider's globs, compiled. They may be hostile and meet every path, hence the limits."""
    if len(patterns) > _MAX_GLOBS or any(len(re.findall(r"\*+", p)) > 3 for p in patterns):
        raise invalid_params(f"at most {_MAX_GLOBS} globs, with 3 wildcards each")
    return compiled(tuple(patterns))


@dataclass
class Job:
    """The one request that a provider is working on."""

    check_input: CheckInput
    may_upload: bool = False
    served: set[str] = field(default_factory=set)
    uploads: dict[str, bytes] = field(default_factory=dict)
    volume: int = 0
    violation: Failure | None = None  # Whatever it answers afterwards does not count.


class Callbacks:
    """The host's handler for the calls of one running provider."""

    def __init__(self, dispatcher: Dispatcher, name: str, grant: Grant, peer: Peer) -> None:
        self._dispatcher = dispatcher
        self._name = name
        self._grant = grant
        self._peer = peer
        self.job: Job | None = None
        self.asked = compiled(())  # The globs that the provider asked for. Its grant limits it too.
        self.may_push = False
        self.messages: deque[dict[str, str]] = deque(maxlen=_KEPT_MESSAGES)
        self.published: OrderedDict[str, list[asp.Diagnostic]] = OrderedDict()

    async def answer(self, frame: asp.Frame) -> asp.Json:
        """The `result` or `error` of the reply."""
        call = self._dispatcher.call("asp", self._peer, str(frame.method))
        job = self.job
        call.request_id = None if frame.id is UNSET else str(frame.id)
        call.record = self._grant.record
        try:
            with call:
                return {"result": await self._dispatch(call, frame, job)}
        except GatewayError as error:
            code, fail_class = _classify(error)
            if job and fail_class != "health" and not job.violation:
                job.violation = Failure("malformed", fail_class, f"{frame.method}: {error}")
            return {
                "error": {"code": code, "message": str(error), "data": {"failClass": fail_class}}
            }

    async def _dispatch(self, call: Call, frame: asp.Frame, job: Job | None) -> object:
        method = METHODS.get(str(frame.method))
        if method is None:
            raise Invalid(Reason.METHOD_NOT_FOUND, "a provider has no such method")
        params = msgspec.Raw(msgspec.json.encode({} if frame.params is UNSET else frame.params))
        root = job.check_input.caller.root if job else None
        try:
            admitted = call.admit(method, self._grant, params, root=root)
        except Invalid as error:  # It may quote the provider.
            raise invalid_params(sanitize_text(str(error))) from None
        return await admitted.run(_Context(self, call, admitted.authority, job))

    def authority_for(self, job: Job) -> Authority:
        """The provider's own authority, in the root of the caller whose job it is."""
        return self._dispatcher.authorize(self._grant, job.check_input.caller.root)

    def may_read(self, authority: Authority, job: Job, path: str) -> bool:
        return (
            self.asked.covers(path)
            and authority.can_read(path)
            and job.check_input.caller.can_read(path)
        )

    async def _readable(
        self, authority: Authority, job: Job, paths: Iterable[str], globs: Globs | None = None
    ) -> list[str]:
        def is_listed(path: str) -> bool:
            trio.from_thread.check_cancelled()
            return (not globs or globs.covers(path)) and self.may_read(authority, job, path)

        return await trio.to_thread.run_sync(lambda: sorted(filter(is_listed, paths)))

    async def list_tree(self, authority: Authority, job: Job, params: asp.ListTree) -> object:
        tree = job.check_input.tree
        if params.baseline and params.baseline != tree.baseline:
            raise Unavailable(Reason.STALE_BASELINE, "that is not the baseline of this request")
        globs = None if params.globs is UNSET else provider_globs(params.globs)
        if params.paths is UNSET:
            subtrees = globs.subtrees() if globs else None
            files = await tree.files_under(subtrees or [""])
        else:
            files = (await tree.find(params.paths)).files
        paths = await self._readable(authority, job, files, globs) if files else []
        await tree.identify(paths)
        left_out = await _left_out_of_clone(tree)
        paths = [path for path in paths if path in tree.blobs and path not in left_out]
        _count_bytes(job, 128 * len(paths))
        return {
            "entries": [{"path": p, "blobId": tree.blobs[p], "kind": "file"} for p in paths],
            "truncated": False,
        }

    async def find_paths(self, authority: Authority, job: Job, params: asp.FindPaths) -> object:
        """The files and folders that exist among those named. Unlike `list_tree` it reads none."""
        tree, caller = job.check_input.tree, job.check_input.caller
        files, folders = await tree.find(params.paths)
        if params.under:
            files.update(await tree.files_under(params.under))
        shown = await self._readable(authority, job, files) if files else []
        _count_bytes(job, 128 * (len(shown) + len(params.paths)))
        return {
            "files": shown,
            "folders": [
                folder
                for folder in sorted(folders)
                if self.asked.reaches(folder)
                and all(who.can_read(folder, directory=True) for who in (authority, caller))
            ],
        }

    async def read_some(
        self, call: Call, authority: Authority, job: Job, blobs: list[str]
    ) -> dict[str, bytes]:
        """The contents of as many of the blobs as can be read and fit in one reply."""
        for blob in dict.fromkeys(blobs):  # One bad id fails the batch, before any read.
            places = job.check_input.paths_of(blob)
            call.target = places[0] if places else blob
            if not any(self.may_read(authority, job, path) for path in places):
                raise Denied(
                    Reason.OUT_OF_SCOPE,
                    f"the blob is at no path that {self._name} may read (rule providers."
                    f"{self._name}.read, and the protected paths); widen that to allow it",
                    Rule("providers.read", self._name, "read", call.target),
                )
            await trio.lowlevel.checkpoint()
        return await job.check_input.read(dict.fromkeys(blobs), MAX_BYTES_PER_CALLBACK)

    async def read_blobs(
        self, call: Call, authority: Authority, job: Job, params: asp.ReadBlob
    ) -> object:
        found = await self.read_some(call, authority, job, params.blobs)
        size = sum(len(found.get(blob, b"")) for blob in params.blobs)
        lacking = next((blob for blob in params.blobs if blob not in found), None)
        if size + (MAX_BLOB_BYTES if lacking else 0) > MAX_BYTES_PER_CALLBACK:
            raise Unavailable(Reason.BLOB_UNAVAILABLE, "the batch is too large; ask for fewer")
        if lacking:
            places = job.check_input.paths_of(lacking)
            path = next(path for path in places if self.may_read(authority, job, path))
            raise Unavailable(
                Reason.BLOB_UNAVAILABLE,
                f"{path} has changed, is unreadable, is over {MAX_BLOB_BYTES} bytes, or was not "
                "fetched into this partial clone",
            )
        reply = _as_reply(job, [(blob, found[blob]) for blob in params.blobs])
        job.served.update(params.blobs)
        return reply

    def put_blobs(self, job: Job, params: asp.PutBlob) -> object:
        if not job.may_upload:
            raise Denied(
                Reason.ACTION_NOT_ALLOWED,
                f"{self._name} may upload only for an edit (rule providers.{self._name}.edit)",
                Rule("providers.edit", self._name),
            )
        ids = []
        for content in (upload.content() for upload in params.blobs):
            _count_bytes(job, len(content) + 128)
            ids.append(asp.blob_id(content))
            job.uploads[ids[-1]] = content
        return {"ids": ids}

    def publish(self, params: asp.Published) -> None:
        if not self.may_push:
            raise Denied(
                Reason.ACTION_NOT_ALLOWED,
                "it did not declare `watch.push`",
                Rule("provider_capabilities", self._name),
            )
        uri = sanitize_text(params.uri)
        self.published.pop(uri, None)
        shown = [
            d
            for d in params.diagnostics[:_KEPT_DIAGNOSTICS]
            if d.location.path == sanitize_text(d.location.path)
        ]
        if shown:
            self.published[uri] = [sanitize_diagnostic(d, self._name, [self._name]) for d in shown]
        if len(self.published) > _KEPT_FILES:
            self.published.popitem(last=False)


class _Context(NamedTuple):
    callbacks: Callbacks
    call: Call
    authority: Authority
    job: Job | None


# All that these change is what the host holds for the provider, in memory.
METHODS: MethodTable[_Context] = MethodTable()


@METHODS.add("window/logMessage", Action.FILES_READ, Effect.READS)
async def log_message(context: _Context, params: asp.LogMessage) -> None:
    context.call.target = params.level  # The text may quote a file, so it stays out of the log.
    context.callbacks.messages.append(
        {"level": params.level, "message": sanitize_text(params.message)}
    )


@METHODS.add("judge/publishDiagnostics", Action.FILES_READ, Effect.READS)
async def publish_diagnostics(context: _Context, params: asp.Published) -> None:
    context.callbacks.publish(params)


@METHODS.add("$/progress", Action.FILES_READ, Effect.READS)
async def progress(context: _Context, params: Any) -> None:
    """Ignore a progress report: the final reply replaces it."""


@METHODS.add("workspace/listTree", Action.FILES_READ, Effect.READS)
async def list_tree(context: _Context, params: asp.ListTree) -> object:
    return await context.callbacks.list_tree(context.authority, _require_job(context.job), params)


@METHODS.add("workspace/readBlob", Action.FILES_READ, Effect.READS)
async def read_blob(context: _Context, params: asp.ReadBlob) -> object:
    job = _require_job(context.job)
    return await context.callbacks.read_blobs(context.call, context.authority, job, params)


# These two are for the shipped providers, whose cost must not follow the size of the repository.
@METHODS.add("gatewayd/findPaths", Action.FILES_READ, Effect.READS)
async def find_paths(context: _Context, params: asp.FindPaths) -> object:
    return await context.callbacks.find_paths(context.authority, _require_job(context.job), params)


@METHODS.add("gatewayd/readSome", Action.FILES_READ, Effect.READS)
async def read_some(context: _Context, params: asp.ReadBlob) -> object:
    job = _require_job(context.job)
    found = await context.callbacks.read_some(context.call, context.authority, job, params.blobs)
    return _as_reply(job, list(found.items()))


@METHODS.add("workspace/putBlob", Action.FILES_READ, Effect.READS)
async def put_blob(context: _Context, params: asp.PutBlob) -> object:
    return context.callbacks.put_blobs(_require_job(context.job), params)


def _require_job(job: Job | None) -> Job:
    if job is None:
        raise Unavailable(Reason.NOT_READY, "content is served only during a request")
    return job


async def _left_out_of_clone(tree: Tree) -> Collection[str]:
    """The files that a sparse, partial clone has neither in its store nor on disk."""
    if not (isinstance(tree, GitTree) and tree.missing):
        return ()
    missing, root = list(tree.missing), tree.root.path
    return await trio.to_thread.run_sync(
        lambda: {path for path in missing if not os.path.lexists(f"{root}/{path}")}
    )


def _as_reply(job: Job, blobs: list[tuple[str, bytes]]) -> object:
    _count_bytes(job, sum(len(content) + 128 for _, content in blobs))
    return {"blobs": [{"id": blob, "encoding": "base64", "bytes": data} for blob, data in blobs]}


def _count_bytes(job: Job, size: int) -> None:
    job.volume += size
    if job.volume > MAX_BYTES_PER_REQUEST:
        raise invalid_params(f"a request moves at most {MAX_BYTES_PER_REQUEST} bytes")


def _classify(error: GatewayError) -> tuple[int, asp.FailClass]:
    if isinstance(error, Denied):
        return -32012, "policy"
    if isinstance(error, Invalid):
        return -32601 if error.reason == Reason.METHOD_NOT_FOUND else -32602, "contract"
    return {"not_ready": -32010, "stale_baseline": -32011}.get(error.reason, -32015), "health"
