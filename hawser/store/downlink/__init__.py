"""The path from the shore to the ships: commands, their encoded batches, backlogs and expiry."""
