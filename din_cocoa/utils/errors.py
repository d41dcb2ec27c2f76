"""The errors that are reported as one line. Any other is a bug, and keeps its traceback."""


class InputError(ValueError):
    """An invalid argument or file from the user."""


EXPECTED_ERRORS = (InputError, OSError, MemoryError, FloatingPointError, ModuleNotFoundError)
