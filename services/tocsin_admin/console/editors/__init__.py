"""The editors of definitions. Their forms are derived from the JSON Schemas of the models."""
