"""The error for a bad file, and the limits on a file's size."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

MOST_BYTES = 4 * 2**30
MOST_LAYERS, MOST_SLOTS = 2**12, 2**13
# Ten times the layers and ten times the experts of DeepSeek-V3 are fewer. Work goes by this, however few the routes.
_MOST_COUNTS = 2**21


class FileError(ValueError):
    """The message is one line, and names the file and the cause."""


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Turns any failure into a `FileError`: the libraries raise whatever their parsers meet."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except FileError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0] or type(error).__name__
        raise FileError(printable(f"{source}: {cause}")) from error


def printable(text: str) -> str:
    """On one line, with control characters escaped."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def quoted(value: object) -> str:
    """The value or its type, short enough for an error message."""
    text = repr(value) if isinstance(value, (str, int, float)) or value is None else f"a {type(value).__name__}"
    return text if len(text) <= 40 else text[:40] + "..."


def require_size(nbytes: int, what: str, limit: int = MOST_BYTES) -> None:
    if nbytes > limit:
        raise ValueError(f"{what} is too large: {nbytes / 2**20:,.0f} MiB, and the limit is {limit // 2**20:,} MiB")


def require_room(shape: Sequence[int], itemsize: int) -> None:
    """Refuse an array that is too large. Call it before allocating the array."""
    require_size(math.prod(int(size) for size in shape) * itemsize, f"its array of shape {list(map(int, shape))}")


def require_model(layers: int, experts: int) -> None:
    """Refuse sizes that no model has. Call it before allocating anything by them."""
    if layers > MOST_LAYERS or experts > MOST_SLOTS or layers * experts > _MOST_COUNTS:
        raise ValueError(
            f"it is too large: it has {layers:,} layers of {experts:,}, "
            f"and the limit is {MOST_LAYERS} layers of {MOST_SLOTS} experts, with {_MOST_COUNTS:,} over all layers"
        )
