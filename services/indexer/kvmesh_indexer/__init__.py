"""Knows which workers are alive and who holds which prefix."""
