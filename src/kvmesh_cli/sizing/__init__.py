"""`kvmesh plan` and `kvmesh probe`."""
