"""Publishing of new inbox items to a tenant's Centrifugo server."""
