"""The transport layer: the gRPC channel, deadlines and retries, and verified downloads."""
