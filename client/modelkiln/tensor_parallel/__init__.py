"""Tensor parallelism at run time: a model's plan as styles for `parallelize_module`, or as one simulated rank."""
