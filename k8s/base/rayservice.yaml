apiVersion: ray.io/v1
kind: RayService
metadata:
  name: manta
spec:
  # `args` are the settings of docs/settings.md. docs/kubernetes.md shows how an overlay edits them.
  serveConfigV2: |
    proxy_location: Disabled
    applications:
      - name: manta
        import_path: deployments.app:build_app
        route_prefix: null
        args:
          model_repository: /models
          http_address: 0.0.0.0
          http_port: 8000
          grpc_address: 0.0.0.0
          grpc_port: 8001
          metrics_port: 8002
          grpc_max_connection_age: 60000
          exit_timeout_secs: 30
          ingress_drain_secs: 10
          ingress_replicas: 3
          ingress_options:
            ray_actor_options:
              resources:
                ingress: 1
          model_defaults:
            ray_actor_options:
              label_selector:
                manta/role: "!head"

  # After an upgrade, the old cluster outlives its gRPC connections and their last requests.
  rayClusterDeletionDelaySeconds: 120

  excludeHeadPodFromServeSvc: true
  # KubeRay sets the selector, which matches every worker. A port that is targeted by name reaches
  # only the pods that declare it.
  serveService:
    spec:
      type: ClusterIP
      ports:
        - {name: serve, port: 8000, targetPort: serve}
        - {name: serve-grpc, port: 8001, targetPort: serve-grpc, appProtocol: kubernetes.io/h2c}
        # Not `metrics`: KubeRay gives that name to Ray's own port, 8080, on every pod.
        - {name: serve-metrics, port: 8002, targetPort: serve-metrics}

  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]

    headGroupSpec:
      # Most models ask for no CPU, so it is this label that keeps them off the head.
      labels:
        manta/role: head
      rayStartParams:
        num-cpus: "0"
        object-store-memory: "500000000"
      template:
        spec:
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            seccompProfile:
              type: RuntimeDefault
          terminationGracePeriodSeconds: 120
          containers:
            - name: ray
              image: manta
              securityContext: *unprivileged
              env: &env
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_DEDUP_LOGS, value: "0"}
                - {name: RAY_worker_niceness, value: "0"}
                - {name: RAY_free_objects_batch_size, value: "1"}
                - {name: RAY_ROTATION_MAX_BYTES, value: "10485760"}
                - {name: RAY_ROTATION_BACKUP_COUNT, value: "2"}
                - {name: RAY_LOG_MONITOR_MAX_OPEN_FILES, value: "32"}
                - {name: RAY_task_events_report_interval_ms, value: "0"}
                - {name: RAY_enable_timeline, value: "0"}
                - {name: RAY_event_stats, value: "0"}
                - {name: RAY_SERVE_METRICS_EXPORT_INTERVAL_MS, value: "10000"}
                # On SIGTERM, Ray gives Serve this long to move the pod's replicas and drain them.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
              envFrom: &credentials
                - secretRef: {name: manta-storage, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                # The head does not listen on these ports. KubeRay keeps only the Service ports that
                # the head declares, under the name `serve` or `serve-*`.
                - {name: serve, containerPort: 8000}
                - {name: serve-grpc, containerPort: 8001}
                - {name: serve-metrics, containerPort: 8002}
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}
              readinessProbe: &ray-is-ready
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 10
              livenessProbe: &ray-is-alive
                httpGet: {path: /api/healthz, port: 52365}
                initialDelaySeconds: 30
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 60
              volumeMounts: &mounts
                - {name: shm, mountPath: /dev/shm}
                - {name: tmp, mountPath: /tmp}
          volumes: &volumes
            # Holds Ray's object store, and counts towards the memory limit as it fills.
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 2Gi}
            # Ray's logs, Manta's sockets, and the cache of remote models.
            - name: tmp
              emptyDir: {}

    workerGroupSpecs:
      # The pods behind the Service. They run models too.
      - groupName: ingress
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        # Room for two ingress replicas, because an update doubles their number. With three pods,
        # that also keeps the first pod to join from taking them all.
        resources:
          ingress: "2"
        rayStartParams: &worker-params
          object-store-memory: "1500000000"
        template:
          spec:
            securityContext: *user
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 120
            topologySpreadConstraints:
              - topologyKey: kubernetes.io/hostname
                maxSkew: 1
                whenUnsatisfiable: ScheduleAnyway
                labelSelector:
                  matchLabels: {ray.io/group: ingress}
                matchLabelKeys: [ray.io/cluster]
            containers:
              - name: ray
                image: manta
                securityContext: *unprivileged
                env: *env
                envFrom: *credentials
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: serve-grpc, containerPort: 8001}
                  - {name: serve-metrics, containerPort: 8002}
                resources:
                  requests: {cpu: "2", memory: 6Gi}
                  limits: {memory: 6Gi}
                # The probe must fail within ingress_drain_secs, and pass soon: on an upgrade, KubeRay
                # moves the Service without waiting for the probe.
                readinessProbe:
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 1
                  timeoutSeconds: 2
                  failureThreshold: 3
                livenessProbe: *ray-is-alive
                volumeMounts: *mounts
            volumes: *volumes

      # Added when replicas ask for more CPUs or memory than the cluster has left.
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: *worker-params
        template:
          spec:
            securityContext: *user
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 120
            containers:
              - name: ray
                image: manta
                securityContext: *unprivileged
                env: *env
                envFrom: *credentials
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {memory: 8Gi}
                # KubeRay's own probe would wait for an ingress, and this group never runs one.
                readinessProbe: *ray-is-ready
                livenessProbe: *ray-is-alive
                volumeMounts: *mounts
            volumes: *volumes
