"""`gatewayd mcp`: an MCP server that offers a grant's files, terminals, memory and checks."""

import os
from importlib.util import find_spec

from gateway.client import ClientError
from gateway.system.paths import GRANT_DIR_VARIABLE


def mcp() -> None:
    """Offer the tools of this pane's grant to an MCP client, on stdio.

    Outside a grant, have the client start `gatewayd run -- gatewayd mcp`.
    """
    if not find_spec("mcp"):
        raise ClientError(
            "extra_missing", "the MCP server is an extra: `pip install 'gatewayd[mcp]'`"
        )
    if not os.environ.get(GRANT_DIR_VARIABLE):
        raise ClientError(
            "no_grant",
            "outside a grant, a model would get all your rights and no sandbox; "
            "have the MCP client start `gatewayd run -- gatewayd mcp`",
        )
    from gateway.cli.mcp.server import serve

    serve()
