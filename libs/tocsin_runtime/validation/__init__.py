"""Parsing and normalization of untrusted input."""
