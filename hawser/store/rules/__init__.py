"""Rule versions, their publication, the versions that each node runs, and their initial loads."""
