"""The Pi Daemon host tool adapter: files."""
