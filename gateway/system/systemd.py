"""What systemd tells a service, and what it wants to hear."""

import os
import socket
from typing import NamedTuple


class Supervision(NamedTuple):
    """How this process was started."""

    by_our_unit: bool = False
    notify_socket: str = ""

    @classmethod
    def take_from_environment(cls) -> "Supervision":
        """The variables are removed, since they are not meant for our children."""
        by_our_unit = bool(os.environ.pop("GATEWAYD_SERVICE", ""))
        return cls(by_our_unit, os.environ.pop("NOTIFY_SOCKET", ""))

    def report_ready(self) -> None:
        """As sd_notify(3) does."""
        if address := self.notify_socket:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
                manager.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
