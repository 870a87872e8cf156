"""Move tensors between ranks: as messages, or through memory that they have in common."""
