"""The sender's HTTP routes."""
