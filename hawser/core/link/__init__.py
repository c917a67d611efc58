"""The protocol between a ship and the gateway, and the limits, priorities and figures of a link."""
