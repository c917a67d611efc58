"""Conflicts: their states, their evidence, and the three-way merge."""
