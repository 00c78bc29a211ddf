# One address, for any client. A gRPC connection stays with one pod until the server asks for a new one.
apiVersion: v1
kind: Service
metadata:
  name: modelkiln
spec:
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
---
# An address for each ready pod, for clients that spread their own calls, as the Python client does.
apiVersion: v1
kind: Service
metadata:
  name: modelkiln-headless
spec:
  clusterIP: None
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
