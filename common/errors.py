"""The exception for problems that an operator can fix, such as a wrong flag or an unreachable peer."""

MODEL_DOES_NOT_FIT = "the model does not fit"  # `up` recognises a worker's error by these words


class SetupError(Exception):
    """A process cannot start or continue. The message is one line that says what is wrong and what to do."""
