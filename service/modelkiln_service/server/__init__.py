"""The gRPC edge, its worker processes, and all that an operator sets or watches.

`python -m modelkiln_service.server` runs it. The front process holds the sockets, the store and the metrics, and
never imports torch; whatever is slow, or could crash, happens in a worker.
"""
