apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: {app.kubernetes.io/name: redis}
  ports:
    - {name: redis, port: 6379}
---
# One is enough: routers go on without the index, and only /chat needs Redis. Its volume holds that history.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
spec:
  serviceName: redis
  selector:
    matchLabels: {app.kubernetes.io/name: redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: redis}
    spec:
      containers:
        - name: redis
          image: redis:8
          # The password comes by standard input, since a command line shows in the node's process list.
          command:
            - sh
            - -ec
            - |
              exec redis-server --bind 0.0.0.0 --port 6379 --dir /data --appendonly yes --save "" - <<EOF
              requirepass "${REDISCLI_AUTH:?}"
              EOF
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: kvmesh, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec:
              command: [sh, -c, "redis-cli -p 6379 ping | grep -qx PONG"]
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: 6379}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
