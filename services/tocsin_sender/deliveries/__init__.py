"""The lifecycle of a row in `deliveries`. Start with `transitions`."""
