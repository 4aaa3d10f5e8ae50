apiVersion: v1
kind: Service
metadata:
  name: router
spec:
  selector: {app.kubernetes.io/name: router}
  ports:
    - {name: http, port: 8081}
    - {name: grpc, port: 8082}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: router}
  template:
    metadata:
      labels: {app.kubernetes.io/name: router}
    spec:
      terminationGracePeriodSeconds: 90
      containers:
        - name: router
          image: kvmesh
          args: [router, --host=0.0.0.0, --port=8081, --grpc-port=8082, "--indexer=indexer:50051"]
          env:
            - name: KVMESH_TOKEN
              valueFrom:
                secretKeyRef: {name: kvmesh, key: token}
            - name: KVMESH_API_KEY
              valueFrom:
                secretKeyRef: {name: kvmesh, key: api-keys}
            - name: KVMESH_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: kvmesh, key: admin-key}
          ports:
            - {name: http, containerPort: 8081}
            - {name: grpc, containerPort: 8082}
          readinessProbe:
            grpc: {port: 8082}
            timeoutSeconds: 5
          # Its gRPC health fails while no worker is ready, which a restart would not mend.
          livenessProbe:
            tcpSocket: {port: 8081}
            initialDelaySeconds: 15
          # The Service sends requests for a moment after the pod begins to stop.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
