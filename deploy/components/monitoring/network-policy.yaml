# Metrics need no token, so only Prometheus's namespace may read them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: modelkiln-metrics
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: modelkiln}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: metrics}
