"""The front process: the gRPC handlers. It never imports torch."""
