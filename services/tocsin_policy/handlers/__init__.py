"""Event handlers that evaluate messages and emit the results."""
