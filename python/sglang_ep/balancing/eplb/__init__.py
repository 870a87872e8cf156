"""Incremental EPLB, and SGLang's as its baseline: when to give experts new homes, and in which order to move them."""
