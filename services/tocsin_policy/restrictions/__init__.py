"""Frequency caps, pauses, stops and suppressions, which block or defer messages."""
