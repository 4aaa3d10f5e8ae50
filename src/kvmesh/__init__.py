"""What the services share: contracts, prefix hashing, the cost model and errors."""
