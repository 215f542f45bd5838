"""The `tocsin` command. This is the only package that imports every service."""
