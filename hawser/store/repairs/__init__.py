"""What the shore does when the two ends may differ: halts, healing, repairs and resends."""
