"""Hawser's decisions, with no I/O: changes, values, rules and the wire format."""
