"""Claiming ready deliveries and calling their providers. Start with `dispatcher`."""
