"""One module for each verb of the `hawser` command."""
