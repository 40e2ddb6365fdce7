"""The history of what grants did to their roots: checkpoints, diffs, undo and the agent log.

A snapshot is the content of a root at one moment, with its Git state. A checkpoint is a snapshot
that is kept, in a series: those of one grant, or of an agent through all its resumes. Each
checkpoint says whether the grant is at work until the next one. That tells what the grant changed
from what someone else changed in between, which an undo leaves alone.
"""
