"""Logs, metrics and traces. Metrics and spans contain no recipient id, address, content or error text."""
