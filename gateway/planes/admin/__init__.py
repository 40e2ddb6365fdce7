"""The admin plane: JSON-RPC for the command line, on the admin socket and each control socket."""
