"""Request key -> entry -> blobs by digest, on a local disk and, between replicas, in an object store."""
