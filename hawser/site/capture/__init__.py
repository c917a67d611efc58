"""Reads what Debezium has captured into Kafka, and turns it into changes."""
