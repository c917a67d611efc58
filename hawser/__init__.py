"""Hawser keeps MySQL tables in step between a fleet of ships and one shore site."""

__version__ = "0.2.0"
