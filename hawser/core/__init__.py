"""Hawser's logic, with no I/O: rows, rules, messages, and the decisions of capture, apply and conflict handling."""
