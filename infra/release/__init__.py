"""Builds the images and the ship's bundle from a clone."""
