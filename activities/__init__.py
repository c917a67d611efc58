"""The Temporal activities, which do the I/O that workflows ask for, and the worker role that runs them."""
