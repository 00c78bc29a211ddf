"""Weight generation: from a Plan to its tensors' bytes, seeded, constructed by a plugin, or read from a checkpoint.

`sources`, `stream` and `computed` run in a build worker, and make values with the client's `modelkiln.weights`. The
other modules work on names and sizes alone, and import no NumPy, so the front process can use them.
"""
