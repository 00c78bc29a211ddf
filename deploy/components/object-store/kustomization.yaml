# Replicas that share their builds through a bucket. The Secret `modelkiln-store` holds its URL, under the key
# MODELKILN_STORE, and its AWS_* variables.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - network-policy.yaml

patches:
  - target: {kind: Deployment, name: modelkiln}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value:
          secretRef: {name: modelkiln-store}
      # Named as well, so that a pod does not start without it.
      - op: add
        path: /spec/template/spec/containers/0/env
        value:
          - name: MODELKILN_STORE
            valueFrom:
              secretKeyRef: {name: modelkiln-store, key: MODELKILN_STORE}
  - target: {kind: HorizontalPodAutoscaler, name: modelkiln}
    patch: |
      - {op: replace, path: /spec/minReplicas, value: 2}
      - {op: replace, path: /spec/maxReplicas, value: 8}
