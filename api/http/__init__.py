"""What the gateway and the operator API share as HTTP servers."""
