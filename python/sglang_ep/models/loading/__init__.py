"""Checkpoint to parameters, in separate steps: names, formats, sharding, then the copies."""
