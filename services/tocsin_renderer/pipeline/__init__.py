"""Rendering of messages: one at a time, in batches, and as previews."""
