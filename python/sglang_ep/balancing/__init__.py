"""Balancing while a server runs: the controller, and the parts that count, route and copy on the device."""
