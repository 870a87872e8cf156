"""Where each layer's experts live, and how many replicas each has."""
