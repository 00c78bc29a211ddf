# One replica that wants a bearer token. It needs the Secret `modelkiln-tokens`: see docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - services.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
  - network-policy.yaml

labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/name: modelkiln

images:
  - name: modelkiln
    newTag: 0.2.0

# Its name holds a hash of its contents, so that a changed setting rolls the pods.
configMapGenerator:
  - name: modelkiln-settings
    envs: [settings.env]
