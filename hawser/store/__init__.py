"""The shore's state in PostgreSQL, with a folder for each subject.

Each folder has its SQL in `*_queries.sql`, and a typed function for each query in `*_queries.py`. The other modules
have the logic. Their functions take a `Session`, so the caller decides what commits together.
"""
