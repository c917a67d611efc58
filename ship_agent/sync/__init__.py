"""Connects the shared intake and apply steps to the ship's SQLite state."""
