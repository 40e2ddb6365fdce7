"""The failures of the machine, which `core.errors.explain` turns into refusals."""

from gateway.system.reasons import Reason


class HostError(Exception):
    """A failure of the machine to do what was asked. The message says what the user can do."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
