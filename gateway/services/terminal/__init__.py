"""The terminal service: windows, tabs and panes on a private tmux server."""
