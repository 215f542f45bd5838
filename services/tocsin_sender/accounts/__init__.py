"""A tenant's configured providers: routing, caching, validation and circuit breakers."""
