"""Which of an expert's replicas computes a route."""
