"""Storage and erasure of recipient profiles."""
