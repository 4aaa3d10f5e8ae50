"""Runs one engine, and owns its slots and its chunk store."""
