# Adds NVIDIA GPUs to compose.yaml. A worker that finds a driver installs the CUDA build of llama-server.
services:
  worker-1: &gpus
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
  worker-2: *gpus
