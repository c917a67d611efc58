"""From the ships to the shore: received batches, the inbox, results and heartbeats."""
