"""The read path: searches entries and builds messages, runs and statistics from them."""
