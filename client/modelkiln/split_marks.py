"""The attribute in which model.py's modules carry their tensor-parallel plan. The server writes it, with no torch.

Its value is a SimpleNamespace, which TorchScript leaves out, of two dicts of plain data. `plan` is the model's:

    version   FORMAT_VERSION
    counts    [[9, "heads", node], ...]: what the degree must divide
    random    whether the model may draw random numbers
    refused   in place of those two: why the plan does not hold for this model

`split` is the module's own, with the fields of `tensor_parallel.splits.Split` that differ from their defaults. A block
that holds split layers may also have `summing_modules`: the paths of the whole modules among them that sum a gradient.
"""

SPLIT_ATTRIBUTE = "_modelkiln_split"
FORMAT_VERSION = 1
