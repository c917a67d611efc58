"""The ship client: intake, outbox and link."""
