"""The shore's two HTTP servers: the gateway, which ships call, and the operator API, which people call."""
