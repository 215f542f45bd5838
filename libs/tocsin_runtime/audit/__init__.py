"""Recording changes in the audit log, which the ledger stores."""
