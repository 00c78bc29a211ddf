# One server for this machine: docker compose -f deploy/compose.yaml up --build
name: modelkiln

services:
  modelkiln:
    image: modelkiln:0.2.0
    build:
      context: ..
    environment:
      # The ports are published on loopback only. Before you widen that, set MODELKILN_TOKENS_FILE instead.
      MODELKILN_ALLOW_INSECURE: "true"
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:9464:9464
    volumes:
      - cache:/var/cache/modelkiln
    tmpfs:
      - /tmp
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 8g
    init: true
    restart: unless-stopped
    # Longer than the 25 seconds for which the server drains.
    stop_grace_period: 30s
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - |
          import sys, grpc
          from grpc_health.v1 import health_pb2 as pb, health_pb2_grpc as rpc
          health = rpc.HealthStub(grpc.insecure_channel(sys.argv[1]))
          sys.exit(health.Check(pb.HealthCheckRequest(), timeout=3).status != pb.HealthCheckResponse.SERVING)
        - 127.0.0.1:50052
      interval: 15s
      start_period: 30s

volumes:
  cache:
