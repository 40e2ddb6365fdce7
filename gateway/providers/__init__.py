"""ASP providers. They run as sandboxed processes, and import nothing of the daemon."""
