"""Console pages for workflows, pauses, templates, campaigns, providers and suppressions."""
