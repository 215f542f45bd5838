"""Local PostgreSQL, Kafka and nginx processes, and their supervisor."""
