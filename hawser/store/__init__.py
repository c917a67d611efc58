"""The shore's PostgreSQL: migrations and named SQL."""
