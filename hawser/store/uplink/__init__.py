"""From the ships to the shore: received batches, the inbox, results, heartbeats and polls."""
