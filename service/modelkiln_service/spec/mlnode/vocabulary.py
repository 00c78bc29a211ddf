"""The node types that mlnode 1.1 has, and how each takes its operands."""

VERSION_KEY = "mlnode_schema_version"
VERSIONS = ("1.0", "1.1")
EXTENSION_KEY = "x-modelkiln"
"""What MLnode has no place for, such as an input's own shape and dtype, or the output's name. mlnode skips it."""
ANY_SIZE = "*"
MAX_LAYER_DEPTH = 10
UNUSABLE_IDS = frozenset({"clear", "items", "keys", "pop", "update", "values"})
"""What a ModuleDict has beyond what every module has."""

JOINS = {"Add": (), "Subtract": (), "Multiply": (), "Divide": (), "Concat": ("dim",), "Stack": ("dim",)}
"""Ops that take any number of operands, with their params."""

TENSOR_OPS = {
    "Flatten": ("start_dim", "end_dim"),
    "Reshape": ("shape",),
    "View": ("shape",),
    "Permute": ("dims",),
    "Transpose": ("dim0", "dim1"),
    "Squeeze": ("dim",),
    "Unsqueeze": ("dim",),
    "Split": ("split_size_or_sections", "dim"),
}
OPS: dict[str, tuple[str, ...]] = {**JOINS, **TENSOR_OPS}

PORTS = {
    "MultiheadAttention": ("query", "key", "value"),
    "Transformer": ("src", "tgt"),
    "TransformerDecoder": ("tgt", "memory"),
    "TransformerDecoderLayer": ("tgt", "memory"),
    "Bilinear": ("input1", "input2"),
}

REDUCTIONS = {"add": "Add", "concat": "Concat", "stack": "Stack"}

_RANKED = """Conv ConvTranspose MaxPool AvgPool AdaptiveAvgPool AdaptiveMaxPool BatchNorm LazyBatchNorm InstanceNorm
    LazyInstanceNorm Dropout"""
_UNRANKED = """Linear LazyLinear Identity SyncBatchNorm GroupNorm LayerNorm RMSNorm LocalResponseNorm Dropout
    AlphaDropout FeatureAlphaDropout Embedding EmbeddingBag RNN GRU LSTM RNNCell GRUCell TransformerEncoder
    TransformerEncoderLayer PixelShuffle PixelUnshuffle ReLU ReLU6 LeakyReLU PReLU RReLU ELU SELU CELU GELU SiLU Mish
    Sigmoid Hardsigmoid LogSigmoid Tanh Tanhshrink Hardtanh Hardswish Hardshrink Softplus Softshrink Softsign Threshold
    Softmax Softmin Softmax2d LogSoftmax"""

ONE_INPUT_LAYERS = frozenset({*_UNRANKED.split(), *(f"{name}{rank}d" for name in _RANKED.split() for rank in "123")})
ONE_INPUT_TYPES = ONE_INPUT_LAYERS | TENSOR_OPS.keys()
BUILDABLE = ONE_INPUT_TYPES | JOINS.keys() | PORTS.keys()
TYPES = BUILDABLE | {"Input", "Block", "custom"}

_RANKED_BY_PATH = "LPPool ZeroPad ConstantPad ReflectionPad ReplicationPad CircularPad"
_UNRANKED_BY_PATH = """GLU Unflatten Upsample UpsamplingNearest2d UpsamplingBilinear2d ChannelShuffle Unfold Fold
    FractionalMaxPool2d FractionalMaxPool3d"""
BY_PATH = frozenset({*_UNRANKED_BY_PATH.split(), *(f"{n}{rank}d" for n in _RANKED_BY_PATH.split() for rank in "123")})
"""torch layers of one input that mlnode builds only as a `custom` node with a path."""
