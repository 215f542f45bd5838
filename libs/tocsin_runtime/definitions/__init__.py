"""Replicated definitions, and the evaluation of workflows."""
