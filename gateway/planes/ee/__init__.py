"""The ee daemon RPC: memory."""
