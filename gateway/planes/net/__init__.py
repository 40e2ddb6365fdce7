"""The sockets inside a filtered grant's namespace: its proxy, its name server, and its ports."""
