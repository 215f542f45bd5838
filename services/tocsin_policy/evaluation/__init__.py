"""Evaluation of the policy rules for a message, and the data that the rules read."""
