"""Audiences: named sets of recipients."""
