"""The content-addressed build cache: key -> entry -> blobs, on local disk and in a shared object store."""
