"""Snapshots, which are initial loads, verifications and repairs."""
