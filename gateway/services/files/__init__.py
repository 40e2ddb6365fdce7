"""File calls, confined to the root of a grant."""
