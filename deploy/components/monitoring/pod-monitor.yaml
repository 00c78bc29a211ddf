apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: modelkiln
spec:
  # The alerts select job="modelkiln", which is this label's value.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {app.kubernetes.io/name: modelkiln}
  podMetricsEndpoints:
    - {port: metrics, interval: 30s}
