"""Temporal workflows, one lifecycle a file. Their histories hold ids and counts, never rows."""
