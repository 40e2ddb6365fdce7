"""The daemon's side of systemd's service protocol."""

import os
import socket
from typing import NamedTuple


class Supervision(NamedTuple):
    """What systemd told this process when it started it, if it did."""

    by_our_unit: bool = False
    notify_socket: str = ""

    @classmethod
    def take_from_environment(cls) -> "Supervision":
        """Read systemd's variables and remove them, since they are not meant for our children."""
        by_our_unit = bool(os.environ.pop("GATEWAYD_SERVICE", ""))
        return cls(by_our_unit, os.environ.pop("NOTIFY_SOCKET", ""))

    def report_ready(self) -> None:
        """Tell systemd that the daemon is ready, as sd_notify(3) does."""
        if address := self.notify_socket:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
                manager.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
