"""The write path: folds reports into entries, updates the counts and publishes status changes."""
