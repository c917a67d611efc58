"""Applies the peer's changes to the business database, exactly once."""
