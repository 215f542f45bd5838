"""Rules that policy and the scheduler must apply identically."""
