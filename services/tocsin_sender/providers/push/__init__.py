"""Mobile and web push providers."""
