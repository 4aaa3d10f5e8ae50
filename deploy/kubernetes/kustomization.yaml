# The manual is docs/deploy.md. The namespace and the Secret `kvmesh` must exist first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvmesh

resources:
  - redis.yaml
  - indexer.yaml
  - worker.yaml
  - router.yaml

# Where you pushed the image that deploy/Dockerfile builds.
images:
  - name: kvmesh
    newName: registry.example.com/kvmesh
    newTag: 0.3.1

# Any option of `kvmesh worker`. A change restarts the workers one by one.
configMapGenerator:
  - name: worker
    literals:
      - KVMESH_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
      # The default is a quarter of the disk, but this volume holds nothing else.
      - KVMESH_CACHE_SIZE=40GB

patches:
  - path: confine.yaml
    target: {kind: Deployment|StatefulSet}
