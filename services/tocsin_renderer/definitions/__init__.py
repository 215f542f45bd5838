"""Storage, caching and validation of templates, layouts and branding."""
