"""The operator console, with one package per section of its menu."""
