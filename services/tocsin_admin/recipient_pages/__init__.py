"""The preference and unsubscribe pages that recipients open from links in messages."""
