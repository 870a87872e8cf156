"""Patches for our model files."""
