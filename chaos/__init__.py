"""Fault injection for Tocsin, with a black-box check of its guarantees. See docs/guarantees.md."""
