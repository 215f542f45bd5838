"""The shared runtime of all services: database, bus, consumer loop, outbox, HTTP, security and settings."""
