"""Connections, migrations, and the records that every subject writes: results, alerts and the audit trail."""
