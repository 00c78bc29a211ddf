# TLS from the Secret `modelkiln-tls`, of the type kubernetes.io/tls. A renewed certificate needs no restart.
# For mutual TLS, also set MODELKILN_TLS_CLIENT_CA=/etc/modelkiln/tls/ca.crt.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: modelkiln-settings
    behavior: merge
    literals:
      - MODELKILN_TLS_CERT=/etc/modelkiln/tls/tls.crt
      - MODELKILN_TLS_KEY=/etc/modelkiln/tls/tls.key

patches:
  - path: deployment.yaml
  # A mesh or a gateway must pass these connections through, and not read them as gRPC.
  - target: {kind: Service, name: "modelkiln(-headless)?"}
    patch: |
      - {op: replace, path: /spec/ports/0/appProtocol, value: tls}
