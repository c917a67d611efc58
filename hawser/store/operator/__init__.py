"""What operators look up and do: status, alerts, metrics, people, recovery and retirement."""
