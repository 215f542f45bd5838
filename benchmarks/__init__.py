"""Benchmarks that compare Tocsin with a Celery baseline on the same machine. Run them with `make bench`."""
