"""Errors, units, field types and record formats, which every other part of the core uses."""
