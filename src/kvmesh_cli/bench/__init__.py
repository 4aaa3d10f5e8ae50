"""`kvmesh bench`: kvmesh beside its alternatives, on the same engines in one run."""
