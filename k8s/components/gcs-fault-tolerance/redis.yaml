apiVersion: v1
kind: Service
metadata:
  name: manta-redis
spec:
  selector:
    app.kubernetes.io/name: manta-redis
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: manta-redis
spec:
  replicas: 1
  # Two Redis pods at once would each hold only a part of Ray's state.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: manta-redis
  template:
    metadata:
      labels:
        app.kubernetes.io/name: manta-redis
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        seccompProfile:
          type: RuntimeDefault
      # Redis is of no use if it goes down with the head, so it avoids the head's node.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {ray.io/node-type: head}
      containers:
        - name: redis
          image: redis:7.4
          args: [redis-server, --requirepass, $(REDIS_PASSWORD), --save, ""]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: manta-redis, key: password}
          ports:
            - {name: redis, containerPort: 6379}
          resources:
            requests: {cpu: 100m, memory: 1Gi}
            limits: {memory: 1Gi}
          readinessProbe:
            tcpSocket: {port: redis}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
