"""The lifecycle and the scheduling of campaigns."""
