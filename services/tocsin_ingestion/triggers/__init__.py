"""Accepting triggers, sends and cancels, and creating their runs."""
