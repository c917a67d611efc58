"""The nodes' identities and their config."""
