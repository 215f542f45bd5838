"""Consuming the Kafka topics of tenants."""
