"""The Typer commands. Heavy imports are lazy, to keep start-up fast."""
