"""Deciding what a grant's programs may see. `system.sandbox` then builds it."""
