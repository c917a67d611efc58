"""The worker role: it runs the workflows and activities, starts and signals them, and reviews alerts."""
