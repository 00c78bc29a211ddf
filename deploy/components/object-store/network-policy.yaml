# DNS, and HTTPS to anywhere. Narrow the second rule to your store, and add its port if that is not 443.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: modelkiln-store
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: modelkiln}
  policyTypes: [Egress]
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    - ports:
        - {port: 443, protocol: TCP}
