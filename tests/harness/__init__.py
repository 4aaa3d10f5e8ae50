"""Real processes for tests, and the yardsticks that tests hold them to."""
