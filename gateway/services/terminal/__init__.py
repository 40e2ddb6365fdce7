"""Terminals, on a private tmux server."""
