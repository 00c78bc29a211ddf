# Two ranks that train one model on made-up tokens. Each fetches only its own share of the weights.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - job.yaml

images:
  # The server's image will do on CPUs. For GPUs, use your own, with the thin client installed.
  - name: modelkiln
    newTag: 0.2.0
