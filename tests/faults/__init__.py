"""A seeded run of faults against a real fleet under load. See `python -m faults --help`, from tests/."""
