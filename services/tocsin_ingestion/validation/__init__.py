"""Validation of definitions and trigger data, beyond what the models check."""
