"""Patches for the CPU platform."""
