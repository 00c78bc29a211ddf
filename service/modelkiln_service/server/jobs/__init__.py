"""Jobs: what a worker runs. The front process runs the small ones itself, on its dispatcher's thread."""
