# Makes clients send a key from the Secret `manta-api-keys`, whose entry `keys.yaml` is the keys file.
# After the component `monitoring`, it has Prometheus send the Secret's entry `prometheus`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # Only the first worker group runs ingresses. Kubernetes updates the file when the Secret changes.
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/-
        value:
          name: api-keys
          secret:
            secretName: manta-api-keys
            items: [{key: keys.yaml, path: keys.yaml}]
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/-
        value: {name: api-keys, mountPath: /etc/manta, readOnly: true}
  - target: {kind: PodMonitor}
    patch: |
      - op: add
        path: /spec/podMetricsEndpoints/0/authorization
        value:
          credentials: {name: manta-api-keys, key: prometheus}
replacements:
  - sourceValue: /etc/manta/keys.yaml
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.serveConfigV2.applications.0.args.api_keys]
        options: {create: true}
