"""NexuML's resolved configuration, in the layout of its release 0.2."""
