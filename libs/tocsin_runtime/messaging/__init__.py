"""Consuming events from the bus, and publishing them through the outbox."""
