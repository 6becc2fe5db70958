# Each pod has its own share of every figure, so all are scraped, ready or not, and queries sum.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: manta
spec:
  # The head declares the port only for KubeRay's sake, and would be a target that is always down.
  selector:
    matchLabels:
      ray.io/node-type: worker
  podMetricsEndpoints:
    # Pods that do not declare it are no targets.
    - port: serve-metrics
      path: /metrics
      interval: 15s
      # With model_namespacing, a series has Triton's `namespace`. This keeps that label's name.
      honorLabels: true
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_namespace]
          targetLabel: kubernetes_namespace
