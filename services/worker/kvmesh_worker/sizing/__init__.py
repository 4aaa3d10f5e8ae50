"""Picks the slots and context that fit a machine."""
