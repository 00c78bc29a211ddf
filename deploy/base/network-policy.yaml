# Calls come in from labelled pods of this namespace and from labelled namespaces. Nothing goes out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: modelkiln
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: modelkiln}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              # Not matchLabels, to which Kustomize would add the server's own label.
              - {key: modelkiln-client, operator: In, values: ["true"]}
        - namespaceSelector:
            matchLabels: {modelkiln-client: "true"}
      ports:
        - {port: grpc}
