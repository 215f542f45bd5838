"""The scenarios of `make chaos`."""
