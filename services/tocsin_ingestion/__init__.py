"""Ingestion: accepts, validates, deduplicates and fans out triggers."""
