"""Who computes which routes of one batch, given all ranks' counts, and which experts to copy for it."""
