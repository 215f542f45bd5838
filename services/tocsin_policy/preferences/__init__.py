"""Storage, validation and resolution of preferences and marketing consent."""
