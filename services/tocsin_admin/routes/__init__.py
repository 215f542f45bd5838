"""The admin service's API routes, under /v1."""
