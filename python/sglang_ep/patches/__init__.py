"""The patch series: one file for each change to SGLang. No other code replaces any of its functions.

A patch's docstring has three paragraphs: what it changes, "Why:" and "Drop when:". Its `apply()` raises if the
change does not take.
"""

from sglang_ep.patches.series import install

__all__ = ["install"]
