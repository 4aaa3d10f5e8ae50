"""The Engine that runs a private llama-server."""
