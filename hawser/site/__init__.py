"""One business database and its capture. The same code serves both ends."""
