"""`kvmesh doctor`: tries the cache on a model and engine, and says what it found."""
