"""A record of each request: made while it runs, kept in Redis, and shown to those who may see it."""
