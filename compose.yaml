name: kvmesh
include:
  - deploy/compose.yaml
