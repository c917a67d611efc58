"""Rules: how they are read, checked and versioned, and how one maps a source row to a change."""
