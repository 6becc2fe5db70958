# Keeps Ray's state in Redis, so that the workers outlive the head. Needs the Secret `manta-redis`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - redis.yaml
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/gcsFaultToleranceOptions
        # No externalStorageNamespace: the two clusters of an upgrade must not share their state.
        value:
          redisAddress: manta-redis:6379
          redisPassword:
            valueFrom:
              secretKeyRef: {name: manta-redis, key: password}
