"""The patch series: one file for each job. No other code replaces any of SGLang's functions.

A patch's docstring has three paragraphs for each change: what it does, "Why:" and "Drop when:". A patch of several
changes first names its job. Its `apply()` makes them in the same order, and raises if one does not take.
"""

from sglang_ep.patches.series import install

__all__ = ["install"]
