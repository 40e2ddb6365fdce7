"""`gatewayd completion`."""

from typing import Literal

from gateway.cli import build


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print the completion script. Save it where your shell looks for those."""
    print(build().generate_completion(shell=shell))
