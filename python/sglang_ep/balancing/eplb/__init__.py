"""Incremental EPLB: when to give experts new homes, and in which order to move them."""
