# Each pod reports only its share of every metric. So all pods are scraped, ready or not, and
# queries sum over them.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: manta
spec:
  # Workers only. The head declares the metrics port because KubeRay needs that, but does not listen
  # on it, so it would be a target that is always down.
  selector:
    matchLabels:
      ray.io/node-type: worker
  podMetricsEndpoints:
    # Pods that do not declare this port are not scraped.
    - port: serve-metrics
      path: /metrics
      interval: 15s
      # With model_namespacing, a series has Triton's `namespace` label. This stops Prometheus
      # from renaming it.
      honorLabels: true
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_namespace]
          targetLabel: kubernetes_namespace
