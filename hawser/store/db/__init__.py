"""Connections and migrations, and what the other folders share: plans, results, signals, alerts and the audit trail."""
