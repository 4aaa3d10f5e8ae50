"""A llama-server that the user runs, as an Engine."""
