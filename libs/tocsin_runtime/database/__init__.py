"""PostgreSQL access: the connection pool, queries, transactions and leases."""
