"""The target's decisions: the order of applying, and whether a change is applied, skipped or a conflict."""
