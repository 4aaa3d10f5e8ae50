# A StatefulSet needs one. Nothing calls it: workers are reached at the pod addresses that they advertise.
apiVersion: v1
kind: Service
metadata:
  name: worker
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: worker}
  ports:
    - {name: grpc, port: 50052}
---
# A worker that stops needs a peer to take its cache.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: worker}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: worker
spec:
  serviceName: worker
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: worker}
    spec:
      # A worker takes up to 60 s (--grace) to finish requests and hand its cache over.
      terminationGracePeriodSeconds: 90
      containers:
        - name: worker
          image: kvmesh
          args: [worker, "--indexer=indexer:50051", "--advertise=$(POD_IP):50052", --data-dir=/data/worker]
          envFrom:
            - configMapRef: {name: worker}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: KVMESH_TOKEN
              valueFrom:
                secretKeyRef: {name: kvmesh, key: token}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: kvmesh, key: hf-token, optional: true}
          ports:
            - {name: grpc, containerPort: 50052}
          # The port opens once the engine and the model are downloaded, for which this allows an hour.
          startupProbe:
            tcpSocket: {port: 50052}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            grpc: {port: 50052}
            timeoutSeconds: 5
          # Its gRPC health fails while it loads or is drained, and it must not be restarted for that.
          livenessProbe:
            tcpSocket: {port: 50052}
          # A worker takes its threads, slots and context from the limits. For a GPU, add nvidia.com/gpu: 1.
          resources:
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: cache, mountPath: /cache}
            - {name: staging, mountPath: /dev/shm}
      volumes:
        # Slot files are staged here. They count against the memory limit, which the worker allows for.
        - name: staging
          emptyDir: {medium: Memory}
  volumeClaimTemplates:
    # The chunks, and the worker's id.
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
    # The engine and the model.
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 30Gi}
