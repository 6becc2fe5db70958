# Has Prometheus scrape Manta, and offers Grafana a dashboard. Needs the Prometheus Operator's CRDs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - podmonitor.yaml
configMapGenerator:
  - name: manta-dashboard
    files:
      - manta.json=dashboard.json
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1"
