"""What travels in a batch: its wire format, control messages and snapshot chunks."""
