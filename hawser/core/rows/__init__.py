"""Tables, values, and the standard change that carries one row's write."""
