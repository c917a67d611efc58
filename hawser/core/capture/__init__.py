"""The source's decisions: how captured changes are numbered, addressed, stored in pages and batched."""
