"""A business MySQL server: connections, its catalog, SQL for rows, and Hawser's own `hawser` schema."""
