"""Helpers that the models and the services share. They are not part of the public API."""
