"""The APIs that clients speak: each one's request as a ClientRequest, and the engine's reply in its words."""
