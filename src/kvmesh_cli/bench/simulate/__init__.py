"""`kvmesh bench simulate`: a request trace on simulated workers, decided by the real placement and eviction."""
