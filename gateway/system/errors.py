class HostError(Exception):
    """The machine cannot do what was asked. The message says what the user can do about it."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
