"""`hawser demo`: an ordinary application that syncs between a shore and two ships, in the sandbox."""
