"""What an operator sees of the balancing."""
