"""The `gatewayd` command. Agents call it all day, so it loads only what one command needs."""

import gc
from typing import NoReturn


def main() -> NoReturn:
    gc.disable()  # Loading makes little garbage, and looking for it is a tenth of the time.
    from gateway.cli.command_line import run_and_exit

    run_and_exit()
