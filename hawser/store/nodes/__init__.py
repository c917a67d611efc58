"""Each node's identity (enrolment, tokens, attributes) and its config (settings, pause)."""
