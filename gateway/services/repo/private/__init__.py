"""The Git directory that sandboxes get in a linked worktree, or in one folder of a checkout.

A sandbox never writes the user's Git directory. It has one of its own, which borrows the user's
objects, and the daemon keeps the two in step. "Inside" is the sandbox's side and "outside" the
user's. A ledger holds what each side had when they were last compared, which tells who has changed
what since. The user's changes go in as they are. The sandbox's come out only as far as `refs`,
`index` and `operations` allow, and their objects only after a check.

The daemon's Git never sees both sides writable, and never reads a config that a sandbox wrote.
"""
