apiVersion: apps/v1
kind: Deployment
metadata:
  name: modelkiln
spec:
  # The autoscaler owns the number of replicas.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    spec:
      automountServiceAccountToken: false
      # They would add variables named MODELKILN_*, which is where settings come from.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: modelkiln}
      containers:
        - name: modelkiln
          image: modelkiln
          args: [serve]
          envFrom:
            - configMapRef: {name: modelkiln-settings}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: metrics, containerPort: 9464}
          # The kubelet's gRPC probes cannot speak TLS, so they have a port of their own, which serves nothing else.
          startupProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            # Unlike readiness, this service stays up while the pod drains.
            grpc: {port: 50052, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            # The server reads the limits, to choose its threads and each worker's share of memory.
            requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 60Gi}
            limits: {cpu: "4", memory: 8Gi, ephemeral-storage: 60Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /var/cache/modelkiln}
            - {name: tmp, mountPath: /tmp}
            # Whole folders, never a subPath, so that a changed Secret reaches the running server.
            - {name: tokens, mountPath: /etc/modelkiln/tokens, readOnly: true}
      volumes:
        - name: cache
          emptyDir: {sizeLimit: 56Gi}
        - name: tmp
          emptyDir: {sizeLimit: 2Gi}
        - name: tokens
          secret: {secretName: modelkiln-tokens, defaultMode: 288}  # 0440
