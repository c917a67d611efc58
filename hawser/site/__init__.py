"""A site: one business database and its capture. The ship and the shore both run this code."""
