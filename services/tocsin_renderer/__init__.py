"""The renderer service: stores templates, and renders approved messages into deliveries."""
