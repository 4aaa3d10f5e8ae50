apiVersion: v1
kind: Service
metadata:
  name: indexer
spec:
  selector: {app.kubernetes.io/name: indexer}
  ports:
    - {name: grpc, port: 50051}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: indexer
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: indexer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: indexer}
    spec:
      containers:
        - name: indexer
          image: kvmesh
          args:
            - indexer
            - --host=0.0.0.0
            - --port=50051
            - --redis=redis://redis:6379
            - --redis-password-file=/secrets/redis/password
          env:
            - name: KVMESH_TOKEN
              valueFrom:
                secretKeyRef: {name: kvmesh, key: token}
          ports:
            - {name: grpc, containerPort: 50051}
          readinessProbe:
            grpc: {port: 50051}
            timeoutSeconds: 5
          # Its gRPC health fails while Redis is down, which a restart would not mend.
          livenessProbe:
            tcpSocket: {port: 50051}
            initialDelaySeconds: 15
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: redis-password, mountPath: /secrets/redis, readOnly: true}
      volumes:
        - name: redis-password
          secret:
            secretName: kvmesh
            items:
              - {key: redis-password, path: password}
