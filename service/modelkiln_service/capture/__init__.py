"""The reader of a trace, which the client records from an `nn.Module`: it makes a Spec of it, without torch."""
