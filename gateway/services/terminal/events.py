"""What the terminal service tells its subscribers. They are called at once, and cannot wait."""

from dataclasses import dataclass

from gateway.services.terminal.pane import Shell


@dataclass(frozen=True)
class Submitted:
    """Enter is about to be sent after some text."""

    shell: Shell


@dataclass(frozen=True)
class CommandEnded:
    shell: Shell


@dataclass(frozen=True)
class Inspected:
    """The shell's pane has printed something, and its processes have just been looked at."""

    shell: Shell


@dataclass(frozen=True)
class ShellEnded:
    """Its pane has ended too, unless that was handed over to another grant."""

    shell: Shell


TerminalEvent = Submitted | CommandEnded | Inspected | ShellEnded
