"""Retrying and discarding dead-lettered records and rows."""
