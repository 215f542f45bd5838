"""Runs: their state, the state machine that advances them, and their storage."""
