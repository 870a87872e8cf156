"""The simulator's error and a default. They have a file of their own, so that the command starts without NumPy."""

# Planning by tokens takes seconds a layer, so in prefill this many layers stand for all.
REPLAYED_LAYERS = 3


class InputError(Exception):
    """The files and options do not fit together. The message is all that the user sees."""
