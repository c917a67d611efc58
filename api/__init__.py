"""The gateway, for ships, and the operator API, for people."""
