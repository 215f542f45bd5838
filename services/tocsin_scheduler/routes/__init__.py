"""The HTTP routes of the scheduler."""
