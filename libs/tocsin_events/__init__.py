"""The events that services exchange, and the topics that carry them."""
