"""Workspaces, grants, policy and the audit log: who may do what, and the record of it."""
