"""Inbox items: commands, queries, the event stream and retention."""
