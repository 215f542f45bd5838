"""The API behind every preference page: what to display to a recipient, and how to save their changes."""
