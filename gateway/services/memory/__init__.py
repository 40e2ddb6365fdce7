"""The memory service: what agents remember, in one SQLite store per workspace."""
