apiVersion: apps/v1
kind: Deployment
metadata:
  name: modelkiln
spec:
  template:
    spec:
      containers:
        - name: modelkiln
          volumeMounts:
            - {name: tls, mountPath: /etc/modelkiln/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: modelkiln-tls, defaultMode: 288}  # 0440
