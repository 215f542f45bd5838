"""The audit log: storage, queries, retention and erasure."""
