"""The inbox's HTTP routes."""
