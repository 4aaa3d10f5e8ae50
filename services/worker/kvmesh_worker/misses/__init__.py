"""Why a request computed tokens: what the worker remembers of earlier prompts, and how it compares them."""
