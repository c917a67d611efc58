"""Settings and sources of the servers that Hawser runs beside."""
