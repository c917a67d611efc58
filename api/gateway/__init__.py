"""The gateway role, which is all that a ship can call."""
