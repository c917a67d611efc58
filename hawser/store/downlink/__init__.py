"""From the shore to the ships: commands, their batches, backlogs and expiry."""
