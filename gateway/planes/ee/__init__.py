"""The ee plane: the ee daemon's RPC protocol, by which agents store and recall memories."""
