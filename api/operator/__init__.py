"""The api role: the operator API, one module for each subject, and the console."""
