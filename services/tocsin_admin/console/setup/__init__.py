"""Console pages for settings, keys, tenants and the inbox demo."""
