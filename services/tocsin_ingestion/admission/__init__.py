"""Admission control for HTTP requests: queue limits, rate limits and group commit."""
