# Adds NVIDIA GPUs to compose.worker.yaml.
services:
  worker:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
