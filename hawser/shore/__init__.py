"""Shore logic that needs both its MySQL and its PostgreSQL, and that the worker and the API share."""
