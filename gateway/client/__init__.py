"""Blocking clients for gatewayd's sockets. The names in `__all__` are the public Python API."""

from gateway.client.admin import AdminClient
from gateway.client.ee import MemoryClient
from gateway.client.nebula import TerminalClient
from gateway.client.pi import FilesClient
from gateway.client.transport import ClientError, NotRunning

__all__ = [
    "AdminClient",
    "ClientError",
    "FilesClient",
    "MemoryClient",
    "NotRunning",
    "TerminalClient",
]
