"""Finds or fetches what `kvmesh up` needs and a fresh machine lacks: programs and a model."""
