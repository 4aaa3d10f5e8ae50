"""The commands that ask a running kvmesh: `status` and `cache`."""
