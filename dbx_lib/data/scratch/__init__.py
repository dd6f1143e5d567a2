"""The files that we derive from a user's data: indexes, snapshots and staged blocks."""
