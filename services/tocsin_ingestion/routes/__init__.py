"""The HTTP routes of ingestion."""
