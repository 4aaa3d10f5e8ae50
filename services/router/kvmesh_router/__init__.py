"""Speaks the public APIs and places each request on a worker."""
