"""Signed tokens, encryption of stored secrets, and webhook signatures."""
