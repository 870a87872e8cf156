"""Plan by a layer's time, from a sample of tokens: the busiest rank's routes, and the busiest link's crossings."""
