apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: modelkiln
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: modelkiln}
  # Without an object store, a replica cannot serve a digest that another built. That component raises both numbers.
  minReplicas: 1
  maxReplicas: 1
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
  behavior:
    # A pod takes its disk cache with it, so they go slowly.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
