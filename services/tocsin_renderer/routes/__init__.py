"""The renderer's HTTP routes."""
