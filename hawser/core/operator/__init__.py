"""The models of the operator API, and the logic behind what operators see and decide."""
