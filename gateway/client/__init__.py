"""Blocking clients for gatewayd's sockets. The names in `__all__` are the public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING

from gateway.client.admin import AdminClient
from gateway.client.transport import ClientError, NotRunning

# Most commands need none of these, and loading them would be a tenth of `gatewayd status`.
_LOADED_ON_USE = {"FilesClient": "pi", "MemoryClient": "ee", "TerminalClient": "nebula"}

if TYPE_CHECKING:
    from gateway.client.ee import MemoryClient
    from gateway.client.nebula import TerminalClient
    from gateway.client.pi import FilesClient
else:

    def __getattr__(name: str) -> type:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LOADED_ON_USE[name]}"), name)


__all__ = [
    "AdminClient",
    "ClientError",
    "FilesClient",
    "MemoryClient",
    "NotRunning",
    "TerminalClient",
]
