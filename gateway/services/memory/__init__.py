"""What agents remember, in one SQLite store per workspace."""
