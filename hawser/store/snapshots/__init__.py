"""Stored snapshots, and the chunk requests that they have open."""
