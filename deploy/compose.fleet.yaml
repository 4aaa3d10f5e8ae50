# Lets other machines join compose.yaml. They call the indexer, and fetch chunks from these workers.
# Ports are published on one address only, since Docker's rules come before the host's firewall.
services:
  indexer:
    ports: ["${KVMESH_FLEET_HOST:?set it to the IP address at which other machines reach this one}:50051:50051"]
  worker-1:
    command: [worker, --workers=2, "--advertise=${KVMESH_FLEET_HOST:-}:50052"]
    ports: ["${KVMESH_FLEET_HOST:-}:50052:50052"]
  worker-2:
    command: [worker, --workers=2, "--advertise=${KVMESH_FLEET_HOST:-}:50053"]
    ports: ["${KVMESH_FLEET_HOST:-}:50053:50053"]
