# Redis, the indexer, two workers and the router on one machine. The manual is docs/deploy.md.
name: kvmesh

x-confined: &confined
  # The same user in both images, since the secrets are files that only their owner can read.
  user: "999:999"
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-kvmesh: &kvmesh
  <<: *confined
  # Only `secrets` builds it: builds that share a tag can collide.
  image: kvmesh:local
  pull_policy: never

x-token: &token
  # One that is given wins over the file.
  KVMESH_TOKEN: ${KVMESH_TOKEN:-}
  KVMESH_TOKEN_FILE: /secrets/fleet/token

x-check: &check
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 1m

x-worker: &worker
  <<: *kvmesh
  environment:
    <<: *token
    KVMESH_INDEXER: indexer:50051
    KVMESH_DATA_DIR: /data
    KVMESH_MODEL: ${KVMESH_MODEL:-}
    KVMESH_ALIAS: ${KVMESH_ALIAS:-}
    KVMESH_SLOTS: ${KVMESH_SLOTS:-}
    KVMESH_CTX: ${KVMESH_CTX:-}
    KVMESH_CACHE_SIZE: ${KVMESH_CACHE_SIZE:-}
    KVMESH_ENGINE_FLAGS: ${KVMESH_ENGINE_FLAGS:-}
    HF_TOKEN: ${HF_TOKEN:-}
  # Slot files are staged here. It is a limit, not a reservation; what does not fit goes to disk.
  shm_size: 32gb
  # A worker takes up to 60 s (--grace) to finish requests and hand its cache over.
  stop_grace_period: 90s
  depends_on:
    indexer: {condition: service_healthy}

services:
  secrets:
    <<: *kvmesh
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    command: [secret, /secrets/fleet/token, /secrets/redis/password]
    restart: "no"
    network_mode: none
    volumes:
      - token:/secrets/fleet
      - redis-password:/secrets/redis

  redis:
    <<: *confined
    image: redis:8
    # The password comes by standard input, since a command line shows in the host's process list.
    command:
      - sh
      - -ec
      - |
        password=$$(cat /secrets/redis/password)
        exec redis-server --bind 0.0.0.0 --port 6379 --dir /data --appendonly yes --save "" - <<EOF
        requirepass "$${password:?}"
        EOF
    healthcheck:
      <<: *check
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(cat /secrets/redis/password) redis-cli -p 6379 ping | grep -qx PONG"]
    volumes:
      - redis:/data
      - redis-password:/secrets/redis:ro
    depends_on:
      secrets: {condition: service_completed_successfully}

  indexer:
    <<: *kvmesh
    command:
      - indexer
      - --host=0.0.0.0
      - --port=50051
      - --redis=redis://redis:6379
      - --redis-password-file=/secrets/redis/password
    environment: *token
    healthcheck:
      <<: *check
      test: [CMD, kvmesh, health, "127.0.0.1:50051"]
    volumes:
      - token:/secrets/fleet:ro
      - redis-password:/secrets/redis:ro
    depends_on:
      redis: {condition: service_healthy}

  # --workers=2 makes each take half of the cores, the memory and the disk.
  worker-1:
    <<: *worker
    command: [worker, --workers=2, "--advertise=worker-1:50052"]
    healthcheck:
      <<: *check
      test: [CMD, kvmesh, health, "127.0.0.1:50052"]
      # The first start downloads the engine and the model.
      start_period: 1h
    volumes:
      - worker-1:/data
      - cache:/cache
      - token:/secrets/fleet:ro
      - ${KVMESH_MODELS_DIR:-no-models}:/models:ro

  worker-2:
    <<: *worker
    command: [worker, --workers=2, "--advertise=worker-2:50053"]
    healthcheck:
      <<: *check
      test: [CMD, kvmesh, health, "127.0.0.1:50053"]
      start_period: 1h
    volumes:
      - worker-2:/data
      - cache:/cache
      - token:/secrets/fleet:ro
      - ${KVMESH_MODELS_DIR:-no-models}:/models:ro

  router:
    <<: *kvmesh
    command:
      - router
      - --host=0.0.0.0
      - --port=8081
      - --grpc-port=8082
      - --indexer=indexer:50051
      - --workers=2
      # Its ports are published on loopback only. Set a key before you publish them any further.
      - --allow-keyless
    environment:
      <<: *token
      KVMESH_API_KEY: ${KVMESH_API_KEY:-}
      KVMESH_ADMIN_KEY: ${KVMESH_ADMIN_KEY:-}
      KVMESH_CORS_ORIGIN: ${KVMESH_CORS_ORIGIN:-}
    ports: ["127.0.0.1:8081:8081", "127.0.0.1:8082:8082"]
    healthcheck:
      <<: *check
      test: [CMD, kvmesh, health, "127.0.0.1:8082"]
      # It is healthy once both workers are.
      start_period: 1h
    stop_grace_period: 90s
    volumes:
      - token:/secrets/fleet:ro
    # It is stopped before the workers, so running requests can finish.
    depends_on:
      indexer: {condition: service_healthy}
      worker-1: {condition: service_started}
      worker-2: {condition: service_started}

volumes:
  token:
  redis-password:
  redis:
  worker-1:
  worker-2:
  # The engine and the models, fetched once for both workers.
  cache:
  # Stays empty. It stands in for KVMESH_MODELS_DIR, since a mount cannot be optional.
  no-models:
