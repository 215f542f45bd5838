"""The scheduler: stores runs and held messages until they are due, and executes workflow steps."""
