"""The ship's SQLite state: the outbox, the inbox and small state records."""
