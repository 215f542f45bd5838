"""Isolating and dead-lettering the records and rows that cannot be processed."""
