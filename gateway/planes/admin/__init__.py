"""JSON-RPC for the command line, on the admin socket and on each grant's control socket."""
