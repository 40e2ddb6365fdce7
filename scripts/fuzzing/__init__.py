"""Coverage-guided fuzzing of the parsers. `scripts/fuzz` runs it."""
