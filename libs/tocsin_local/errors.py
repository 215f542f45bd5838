"""Errors raised while starting local processes."""


class LocalError(Exception):
    """A local process could not be started. The message is displayed to the user."""


class ProgramUnavailableError(LocalError):
    """A required program is not installed and could not be downloaded."""
