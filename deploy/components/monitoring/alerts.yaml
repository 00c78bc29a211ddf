# Without the operator, what is under `spec` is a rule file for Prometheus as it stands.
# No alert counts invalid specs or failed builds: those are the callers' mistakes.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: modelkiln
spec:
  groups:
    - name: modelkiln
      rules:
        - alert: ModelkilnDown
          expr: max by (namespace) (up{job="modelkiln"}) == 0 or absent(up{job="modelkiln"})
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No replica answers.
            description: Read the pods' events and logs. A missing Secret or a wrong setting stops a pod at its start.

        - alert: ModelkilnServerErrors
          expr: |
            sum by (namespace) (rate(modelkiln_requests_total{code=~"INTERNAL|UNKNOWN|DATA_LOSS"}[10m]))
              / sum by (namespace) (rate(modelkiln_requests_total[10m])) > 0.02
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: More than 2% of calls fail through a fault of the server.
            description: Look for lines of the level error in the logs. Each has its request id.

        - alert: ModelkilnRefusingCalls
          expr: |
            sum by (namespace) (rate(modelkiln_requests_total{code="RESOURCE_EXHAUSTED"}[10m]))
              / sum by (namespace) (rate(modelkiln_requests_total[10m])) > 0.1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: More than 10% of calls are refused for want of room.
            description: If queues are full, add replicas or workers. Otherwise look in the logs for a full cache.

        - alert: ModelkilnSlowQueue
          expr: |
            histogram_quantile(0.9, sum by (namespace, pool, le) (rate(modelkiln_queue_duration_seconds_bucket[10m]))) > 30
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: One job in ten waits more than 30 seconds for a worker.
            description: Add replicas, or give the pods more cores and more workers.

        - alert: ModelkilnWorkersLost
          expr: |
            sum by (namespace, reason) (increase(modelkiln_worker_restarts_total{reason=~"crash|timeout|memory"}[30m])) > 3
          labels: {severity: warning}
          annotations:
            summary: Workers keep crashing, running out of time or passing their memory cap.
            description: Each fails only its own request. The label `reason` says which limit to look at.

        - alert: ModelkilnStoreDown
          expr: min by (namespace) (modelkiln_store_up) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: A replica cannot reach the object store.
            description: It goes on from its own disk, and other replicas cannot serve what it builds meanwhile.

        - alert: ModelkilnBuildsNotShared
          expr: max by (namespace) (modelkiln_store_unpublished) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: A replica has long had builds that are not in the object store.
            description: Other replicas cannot serve them, and they are lost with the pod. Its log has the store's errors.

        - alert: ModelkilnDamagedBlobs
          expr: sum by (namespace, tier) (increase(modelkiln_damaged_blobs_total[1h])) > 0
          labels: {severity: warning}
          annotations:
            summary: Stored bytes did not match their digest.
            description: They are built again. Suspect the node's disk, or another writer in the bucket.

        - alert: ModelkilnLibraryFailed
          expr: max by (namespace) (modelkiln_registry_libraries{state="failed"}) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: An installed library did not load.
            description: Specs that name its components are refused. Run `modelkiln library list` in a pod.
