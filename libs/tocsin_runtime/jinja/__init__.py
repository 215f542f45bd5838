"""The minijinja filters and tests that expressions and templates share."""
