"""Held messages and digests."""
