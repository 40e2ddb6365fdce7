"""Working out under whom, and with which rules, an ended agent starts again."""

import os
import shlex

from gateway.core.authority import Authority
from gateway.core.errors import Refused
from gateway.core.grants import Grant, GrantRecord
from gateway.core.registry import NewGrant, Registry
from gateway.core.settings import Settings
from gateway.services.agents.roster import Agent
from gateway.services.repo import layout
from gateway.system.reasons import Reason


def has_same_rights(sibling: Grant, record: GrantRecord) -> bool:
    """Whether `sibling` has the rights in `record`.

    If so, it can resume the agent as a child of its own, which widens nothing.
    """
    keys = "parent", "root", "profile", "amendment", "ceilings"
    return all(getattr(sibling.record, key) == getattr(record, key) for key in keys)


def original_grant(
    settings: Settings,
    registry: Registry,
    caller: Authority,
    agent: Agent,
    record: GrantRecord | None,
) -> tuple[Authority, NewGrant]:
    """The parent and the grant that give the agent no more than it had."""
    if record is None:
        raise _needs_profile(agent, "the rules that it had have been forgotten")
    parent = _parent_of(registry, caller, agent)
    roots = agent.workspace, layout.checkout_within(agent.workspace, record.root)
    if not os.path.isdir(record.root) or record.root not in roots:
        raise Refused(
            Reason.ACTION_FAILED, f"{record.root} is no longer a checkout of this workspace"
        )
    # If the profile has been tightened in the config since, that holds too.
    config, today = settings.config, None
    if parent.grant.is_owner and record.profile_name in config.profiles:
        today = config.profile_in(agent.workspace, record.profile_name)
    ceilings = record.ceilings
    if today and today not in (record.profile, *ceilings):
        ceilings = (*ceilings, today)
    grant = NewGrant(
        agent.name,
        record.profile_name,
        record.profile,
        record.root,
        amendment=record.amendment,
        ceilings=ceilings,
    )
    return parent, grant


def _parent_of(registry: Registry, caller: Authority, agent: Agent) -> Authority:
    was_the_owners = len(agent.lineage) == 2  # The workspace may have been added anew since.
    parent = caller.grant.owner if was_the_owners else registry.by_key(agent.lineage[1])
    if parent is None:
        raise _needs_profile(agent, "the grant that started it has ended, and its limits with it")
    if not caller.grant.governs(parent):
        raise _needs_profile(agent, f"it was started by {parent.name!r}, and not from here")
    return caller.as_descendant(parent)


def _needs_profile(agent: Agent, why: str) -> Refused:
    return Refused(
        Reason.PROFILE_NEEDED,
        f"{agent.name!r} cannot be resumed as it was: {why}. Choose its rights with "
        f"`gatewayd agent resume {shlex.quote(agent.name)} --profile NAME`",
    )
