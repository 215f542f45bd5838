"""Console pages for the overview, messages, failures and recipients."""
