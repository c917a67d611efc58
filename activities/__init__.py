"""The effects that workflows ask for, and the worker role that runs them."""
