"""The handlers of `runtime.describe`, `runtime.snapshot` and `events.subscribe`."""

from itertools import count

from gateway import __version__
from gateway.core.config import Action
from gateway.core.methods import Effect, Who
from gateway.planes.nebula import wire
from gateway.planes.nebula.context import METHODS, Context
from gateway.services.terminal.views import Snapshot

_PUBLISHED_ORDER = """
    runtime.describe runtime.snapshot runtime.orchestrate events.subscribe agents.list agent.start
    agent.fork agent.get agent.delegate agent.prompt agent.paste agent.read agent.wait window.create
    window.close window.focus tab.new tab.close tab.rename tab.move pane.split pane.close pane.zoom
    pane.resize pane.prompt pane.paste pane.read pane.procs pane.send_key pane.run pane.exec
    pane.wait
"""
_FEATURES = """
    pane.wait.after_seq pane.wait.lifecycle events.pane_lifecycle env.pane_identity
    layout.typed_mutations pane.exec.non_tty agent.wait.identity agent.delegate.callback
    agent.fork.transactional_worktree agent.worktree.provenance runtime.orchestrate.typed_steps
    runtime.orchestrate.agent_ready
"""
_COMMANDS = {
    "pane": ["list", "new", "run", "send", "read", "wait", "close"],
    "agent": ["start", "list", "read", "send", "wait", "delegate", "resume", "stop"],
}
_subscription_ids = count(1)


@METHODS.add("runtime.describe", Who.ANY_GRANT, Effect.READS)
async def describe(context: Context, params: wire.Ignored | None) -> wire.Description:
    return wire.Description(
        app_version=__version__,
        protocol=wire.PROTOCOL,
        protocol_version=wire.VERSION,
        supported_versions=[wire.VERSION],
        schema="docs/runtime-api-v1.schema.json",
        capabilities=sorted(METHODS, key=_PUBLISHED_ORDER.split().index),
        features=_FEATURES.split(),
        env={
            "term_program": "pebrel",
            "pane": "PEBREL_PANE_ID",
            "cli": "PEBREL_CLI",
            "bin_dir": "PEBREL_BIN_DIR",
            "remote_marker": "NEBULA_PANE_REMOTE",
            "bin_dir_on_path": True,
        },
        commands=_COMMANDS,
    )


@METHODS.add("runtime.snapshot", Action.TERMINAL, Effect.READS)
async def snapshot(context: Context, params: wire.Ignored | None) -> Snapshot:
    return await context.terminals.fresh_snapshot(context.authority)


@METHODS.add("events.subscribe", Action.TERMINAL, Effect.READS)
async def subscribe(context: Context, params: wire.SubscribeParams) -> wire.Subscribed:
    terminals = context.terminals
    subscription = terminals.snapshots(context.authority, params.since_revision)
    context.events = context.until_closed.enter_context(subscription)
    return wire.Subscribed(next(_subscription_ids), terminals.revision)
