"""The two long activities that move rows: `apply` for the ships' changes, and `emit` for the shore's."""
