"""The models of the operator API, and the logic behind what operators see and decide.

The models' class and field names are published in the OpenAPI description, as are their docstrings and descriptions.
"""
