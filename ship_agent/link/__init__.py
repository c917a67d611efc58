"""The ship's calls to the gateway: sending batches, the long poll and the heartbeat."""
