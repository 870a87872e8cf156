"""The simulator's error. It has a file of its own, so that the command can start without importing NumPy."""


class InputError(Exception):
    """The files and options do not fit together. The message is all that the user sees."""
