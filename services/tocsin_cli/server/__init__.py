"""Configuration, migration, checking and running of the services."""
