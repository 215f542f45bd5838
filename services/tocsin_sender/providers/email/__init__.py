"""Email providers, and the message and MIME code that they share."""
