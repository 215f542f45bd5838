"""Background tasks, their health and the periodic cleanup."""
