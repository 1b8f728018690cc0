"""The error that a user can act on."""


class SetupError(Exception):
    """A process cannot start, or go on. The message is one line: what was wrong, and what to do about it."""
