"""The ship client: it sends the ship's changes to the shore, and applies the shore's commands."""
