"""Coding agents in panes: starting them, knowing their state, and their worktrees."""
