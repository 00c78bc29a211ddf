"""The gRPC server, which `python -m modelkiln_service.server` runs.

The front process (`rpc`) holds the sockets, the store and the metrics, and never imports torch. Whatever is slow, or
could crash, is a job (`jobs`) that runs in a worker process (`workers`).
"""
