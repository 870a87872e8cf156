"""Patches for the portable CPU platform."""
