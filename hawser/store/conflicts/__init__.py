"""Stored conflicts, their evidence, and the decisions that people make about them."""
