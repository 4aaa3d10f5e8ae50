"""`kvmesh engine`."""


def engine() -> None:
    """Run a safetensors model behind the line protocol."""
