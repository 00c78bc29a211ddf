"""Where modelkiln disagrees with torch on purpose. Each docstring is a line of docs/layers.md."""

REFUSED, ACCEPTED = [], []


def refused(rule):
    REFUSED.append(rule)
    return rule


def accepted(rule):
    ACCEPTED.append(rule)
    return rule


def refused_on_purpose(case, tensors=()):
    """`tensors` are torch's weights and results, once it has run."""
    return case.mistyped or any(t.numel() == 0 for t in tensors) or any(rule(case) for rule in REFUSED)


def accepted_on_purpose(case):
    return any(rule(case) for rule in ACCEPTED)


def items(value):
    return value if isinstance(value, list) else [value]


@refused
def window_of_padding(case):
    """A max pool with padding, whose dilation is wider than its input: torch's gradient can write out of bounds."""
    if not case.type.startswith("MaxPool") or not case.shapes.get("input"):
        return False
    axes = int(case.type[-2])
    paddings, dilations = ((items(case.params.get(param, 0)) * axes)[:axes] for param in ("padding", "dilation"))
    rows = zip(case.shapes["input"][-axes:], paddings, dilations, strict=False)
    return any(padding and type(dilation) is int and size < dilation for size, padding, dilation in rows)


@refused
def unknown_param(case):
    """A param that torch takes and ignores, as `Identity` does any. The deprecated `size_average` and `reduce` too."""
    return case.type == "Identity" and bool(case.params)


@accepted
def batch_of_one(case):
    """Batch normalisation with running statistics puts no constraint on a free batch size, so evaluation may use 1."""
    shape = case.shapes.get("input", [])
    return (
        "BatchNorm" in case.type and case.params.get("track_running_stats", True) and set(shape[:1] + shape[2:]) == {1}
    )


@accepted
def in_place(case):
    """`inplace` is dropped, so what torch cannot do in place is accepted."""
    return case.params.get("inplace") is True and case.type in ("ELU", "CELU", "LeakyReLU", "RReLU")


@accepted
def torch_slips(case):
    """A list of one size in a few layers, and a lazy instance norm of an input with no batch: both trip torch."""
    if case.type.startswith("LazyInstanceNorm"):
        return len(case.shapes["input"]) == int(case.type[-2]) + 1
    trips = case.type.startswith(("LPPool1d", "MaxUnpool")) or "output_size" in case.shapes
    return trips and any(isinstance(value, list) and len(value) == 1 for value in case.params.values())


POSITIVE = ("num_features", "num_channels", "kernel_size", "stride", "dilation")
NOT_NEGATIVE = ("eps", "layer_norm_eps", "label_smoothing")


@refused
def meaningless_value(case):
    """A value of the wrong sign that torch does not look at, such as a negative `eps`."""
    for param, value in case.params.items():
        numbers = [item for item in items(value) if type(item) in (int, float)]
        if (param in POSITIVE and any(n < 1 for n in numbers)) or (
            param in NOT_NEGATIVE and any(n < 0 for n in numbers)
        ):
            return True
    return False


@refused
def pooling_slips(case):
    """An empty list as `stride` or `padding`, an `output_ratio` with a spare entry, unpooling's negative `padding`."""
    if len(items(case.params.get("output_ratio"))) > 3:
        return True
    crops = any(type(amount) is int and amount < 0 for amount in items(case.params.get("padding")))
    return [] in (case.params.get("stride"), case.params.get("padding")) or (
        case.type.startswith("MaxUnpool") and crops
    )


@refused
def convolution_slips(case):
    """A convolution's negative `padding`, `groups` that a lazy layer would round, or a bad `output_padding` unused."""
    params = case.params
    if "Conv" not in case.type:
        return False
    crops = any(type(amount) is int and amount < 0 for amount in items(params.get("padding")))
    rounds = case.type.startswith("Lazy") and params.get("out_channels", 0) % (params.get("groups") or 1)
    unused = "output_size" in case.shapes and params.get("output_padding", 0) not in (0, 1, [0], [1])
    return bool(crops or rounds or unused)


@refused
def overflowing_value(case):
    """A value that the input's dtype cannot hold, where torch would wrap it or has no use for it."""
    if case.type in ("Threshold", "Hardtanh"):
        return case.dtype_of("input") == "uint8" and any(
            type(n) in (int, float) and n < 0 for n in case.params.values()
        )
    pads_nothing = case.type.startswith("ConstantPad") and max(items(case.params.get("padding", 0))) <= 0
    return pads_nothing and (abs(case.params.get("value", 0)) > 127 or case.dtype_of("input") == "uint8")


@refused
def circular_crop(case):
    """Circular padding that would copy from a part that it crops."""
    if not case.type.startswith("CircularPad"):
        return False
    amounts = items(case.params.get("padding", 0))
    sides = zip(reversed(case.shapes["input"]), amounts[::2], amounts[1::2], strict=False)
    return any(min(pair) < 0 < max(pair) and max(pair) - min(pair) > size for size, *pair in sides)


@refused
def lstm_state(case):
    """An LSTM's `c_0` in another dtype than its weights, or a cell's state of another rank, which can crash torch."""
    has_odd_rank = case.type == "LSTMCell" and len(set(map(len, case.shapes.values()))) > 1
    return has_odd_rank or (case.type.startswith("LSTM") and case.dtype_of("c_0") != case.dtype)


@refused
def packed_shapes(case):
    """Beside `lengths`, an input of another batch size, or a first state of another shape: packed, torch lets it by."""
    if "lengths" not in case.shapes:
        return False
    shape, params = case.shapes.get("input", []), case.params
    batch = shape[not params.get("batch_first") :][:1]
    depth = params.get("num_layers", 1) * (2 if params.get("bidirectional") else 1)
    states = [case.shapes[port][:-1] for port in ("h_0", "c_0") if port in case.shapes]
    return case.shapes["lengths"] != batch or any(state != [depth, *batch] for state in states)


@refused
def mask_dtype(case):
    """An additive attention mask in another dtype than the weights, which only some of torch's kernels take."""
    return any("mask" in port and "float" in dtype and dtype != case.dtype for port, dtype in case.dtypes.items())


@refused
def loss_shapes(case):
    """Shapes that torch does not document for the multi-label, margin, cosine and CTC losses, and lets through."""
    shapes = list(case.shapes.values())
    match case.type, shapes:
        case "MultiLabelSoftMarginLoss" | "MultiLabelMarginLoss", [given, target]:
            return given != target or not given or len(items(case.params.get("weight"))) not in (1, given[-1])
        case "MultiMarginLoss", [given, target]:
            return not given or given[:-1] != target
        case "CosineEmbeddingLoss", [first, second, target]:
            return first != second or first[:-1] != target
        case "CTCLoss", [given, targets, *lengths]:
            return lengths != [given[1:-1]] * 2 or (len(given), len(targets)) == (2, 2)
    return False


@refused
def narrow_indices(case):
    """A bag's indices and offsets, CTC targets, and a recurrent layer's `lengths` must be int32 or int64."""
    ports = ("input", "offsets") if case.type == "EmbeddingBag" else ("targets", "lengths")
    return any(case.dtypes.get(port, "int64") not in ("int32", "int64") for port in ports)


PROMOTING = ("L1Loss", "MSELoss", "SmoothL1Loss", "KLDivLoss", "PoissonNLLLoss", "CrossEntropyLoss")


@refused
def loss_dtypes(case):
    """A loss's prediction must be floating. Where torch promotes by no one rule, a floating target must match it."""
    if not case.type.endswith("Loss") or not case.shapes:
        return False
    first, *others = map(case.dtype_of, case.shapes)
    if case.type == "CosineEmbeddingLoss" and case.dtype_of("input2") != first:
        return True
    mixed = any("float" in other and other != first for other in others)
    return (
        "float" not in first
        or "bool" in others
        or (mixed and (case.type not in PROMOTING or [] in case.shapes.values()))
    )


@refused
def no_bags(case):
    """`include_last_offset` with one offset, which leaves no bag and can crash torch."""
    return bool(case.params.get("include_last_offset")) and case.shapes.get("offsets") == [1]
