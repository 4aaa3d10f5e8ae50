"""KV state on disk, as a prefix tree of chunks (docs/store.md)."""
