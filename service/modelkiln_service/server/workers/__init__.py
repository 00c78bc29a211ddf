"""Worker processes: the pool and handle in the front process, a worker's main loop, and their protocol."""
