"""The `hawser` command, one file a verb. Heavy libraries are imported only by the verbs that need them."""
