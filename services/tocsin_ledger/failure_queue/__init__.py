"""The failure queue: failed messages, dead letters and lost offset ranges."""
