"""The `hawser` command. Each verb has a module in `verbs`, and imports only the heavy libraries that it needs."""
