# One worker with a whole machine, for a fleet that runs elsewhere. The manual is docs/deploy.md.
name: kvmesh-worker

services:
  worker:
    image: kvmesh:local
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    command:
      - worker
      - --advertise=${KVMESH_FLEET_HOST:?set it to the IP address at which other machines reach this one}:50052
    ports: ["${KVMESH_FLEET_HOST:-}:50052:50052"]
    environment:
      KVMESH_TOKEN: ${KVMESH_TOKEN:?set it to the token of the fleet}
      KVMESH_INDEXER: ${KVMESH_INDEXER:?set it to HOST:PORT of the indexer}
      KVMESH_DATA_DIR: /data
      KVMESH_MODEL: ${KVMESH_MODEL:-}
      KVMESH_ALIAS: ${KVMESH_ALIAS:-}
      KVMESH_SLOTS: ${KVMESH_SLOTS:-}
      KVMESH_CTX: ${KVMESH_CTX:-}
      KVMESH_CACHE_SIZE: ${KVMESH_CACHE_SIZE:-}
      KVMESH_ENGINE_FLAGS: ${KVMESH_ENGINE_FLAGS:-}
      HF_TOKEN: ${HF_TOKEN:-}
    healthcheck:
      test: [CMD, kvmesh, health, "127.0.0.1:50052"]
      interval: 10s
      timeout: 10s
      retries: 3
      start_period: 1h
    volumes:
      - data:/data
      - cache:/cache
      - ${KVMESH_MODELS_DIR:-no-models}:/models:ro
    # These are as in compose.yaml, which gives the reasons.
    user: "999:999"
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    shm_size: 32gb
    stop_grace_period: 90s

volumes:
  data:
  cache:
  no-models:
