"""Patches for any host."""
