"""The events of the terminal service. Subscribers are called at once, and cannot wait."""

from dataclasses import dataclass

from gateway.services.terminal.pane import Shell


@dataclass(frozen=True)
class Submitted:
    """The event that Enter is about to be sent after some text."""

    shell: Shell


@dataclass(frozen=True)
class CommandEnded:
    """The event that the shell's command has ended."""

    shell: Shell


@dataclass(frozen=True)
class Inspected:
    """The event that a pane's processes have been inspected, after it printed something."""

    shell: Shell


@dataclass(frozen=True)
class ShellEnded:
    """The event that a shell has ended. So has its pane, unless another grant was given that."""

    shell: Shell


TerminalEvent = Submitted | CommandEnded | Inspected | ShellEnded
