# What every pod shares. The kustomization's target decides where it applies, not this kind and name.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      # A Service with a name such as kvmesh would inject KVMESH_PORT, which kvmesh reads as --port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Makes the pause container process 1, so that orphans are reaped and SIGTERM also ends a download.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        # Otherwise every start would walk the store, and open its private files to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
