"""What torch itself makes of a case. Nothing here comes from the catalog."""

import operator
import re
import warnings
from functools import reduce

import torch
from torch import nn
from torch.nn.utils import parametrizations, rnn

FUNCTIONS = {
    "Add": lambda: lambda *xs: reduce(operator.add, xs),
    "Subtract": lambda: lambda *xs: reduce(operator.sub, xs),
    "Multiply": lambda: lambda *xs: reduce(operator.mul, xs),
    "Divide": lambda: lambda *xs: reduce(operator.truediv, xs),
    "Concat": lambda dim=-1: lambda *xs: torch.cat(xs, dim),
    "Stack": lambda dim=0: lambda *xs: torch.stack(xs, dim),
    "Reshape": lambda shape: lambda x: x.reshape(shape),
    "View": lambda shape: lambda x: x.reshape(shape),
    "Permute": lambda dims: lambda x: x.permute(dims),
    "Transpose": lambda dim0=0, dim1=1: lambda x: x.transpose(dim0, dim1),
    "Squeeze": lambda dim=None: lambda x: x.squeeze() if dim is None else x.squeeze(dim),
    "Unsqueeze": lambda dim: lambda x: x.unsqueeze(dim),
    "Split": lambda split_size_or_sections=2, dim=0: lambda x: torch.split(x, split_size_or_sections, dim),
}
RESULTS = {
    "RNN": ("output", "h_n"),
    "GRU": ("output", "h_n"),
    "LSTM": ("output", "h_n", "c_n"),
    "RNNCell": ("h_1",),
    "GRUCell": ("h_1",),
    "LSTMCell": ("h_1", "c_1"),
    "MultiheadAttention": ("attn_output", "attn_output_weights"),
    "AdaptiveLogSoftmaxWithLoss": ("output", "loss", "log_prob"),
}
CALL_FLAGS = ("is_causal", "src_is_causal", "tgt_is_causal", "memory_is_causal", "average_attn_weights")
# torch has no half-precision CPU kernel for these, so they are judged in float32.
WIDENED = ("AvgPool3d", "LPPool3d", "LocalResponseNorm", "RReLU", "MultiMarginLoss", "MultiLabelMarginLoss", "CTCLoss")


class Judge(nn.Module):
    """The plain torch layer, under the key `layer`. It takes tensors by port, and gives those that the case reads."""

    def __init__(self, case):
        super().__init__()
        self.case, self.dtype = case, getattr(torch, case.dtype)
        params = {name: tuple(value) if isinstance(value, list) else value for name, value in case.params.items()}
        attends = "Transformer" in case.type or case.type == "MultiheadAttention"
        self.flags = {name: params.pop(name) for name in CALL_FLAGS if attends and name in params}
        with warnings.catch_warnings(action="ignore"):
            self.layer = self._layer(case.type, params)
        if case.type not in ("Parameter", "Buffer"):
            self.to(self.dtype)

    def _layer(self, name, params):
        if name in FUNCTIONS:
            return FUNCTIONS[name](**params)
        if name in ("Parameter", "Buffer"):
            zeros = (lambda shape, dtype=self.case.dtype: torch.zeros(shape, dtype=getattr(torch, dtype)))(**params)
            return getattr(nn, name)(zeros)
        if name in ("TransformerEncoder", "TransformerDecoder"):
            depth, has_norm = params.pop("num_layers", 6), params.pop("norm", False)
            layer = getattr(nn, f"{name}Layer")(**params)
            return getattr(nn, name)(layer, depth, nn.LayerNorm(params["d_model"]) if has_norm else None)
        if "indices" in self.case.reads:
            params["return_indices"] = True
        self.class_weights = {}
        for param in ("weight", "pos_weight") if name.endswith("Loss") else ():
            if params.get(param) is not None:
                self.class_weights[param] = torch.tensor(params.pop(param), dtype=torch.float64)
        if re.fullmatch("(Lazy)?(Linear|Conv.*)", name):
            return self._weight_normed(name, **params)
        return getattr(nn, name)(**params)

    def _weight_normed(self, name, weight_norm=False, weight_norm_dim=0, **params):
        layer = getattr(nn, name)(**params)
        if not weight_norm:
            assert weight_norm_dim == 0
            return layer
        if name.startswith("Lazy"):
            layer(self.case.tensors()["input"].float())
        return parametrizations.weight_norm(layer, dim=weight_norm_dim)

    def forward(self, tensors):
        name = self.case.type
        first = next(iter(tensors.values()), None)
        widened = name in WIDENED and first.dtype in (torch.float16, torch.bfloat16)
        if (widened and name != "RReLU") or (widened and first.dtype is torch.float16):
            tensors = {port: tensor.float() if tensor is first else tensor for port, tensor in tensors.items()}
        # `inplace` would otherwise change the caller's data.
        tensors = {
            port: tensor.clone() if self.case.params.get("inplace") else tensor for port, tensor in tensors.items()
        }
        with warnings.catch_warnings(action="ignore"):
            results = flatten(self._call(name, tensors))
        if widened:
            results = [results[0].to(first.dtype)]
        ports = map(str, range(len(results))) if name == "Split" else RESULTS.get(name, ("output", "indices"))
        by_port = dict(zip(ports, results, strict=False))
        return [by_port[port] for port in self.case.reads] or results[:1]

    def _call(self, name, tensors):
        if name in ("Parameter", "Buffer"):
            return self.layer
        if name in FUNCTIONS:
            return self.layer(*tensors.values())
        if name == "MultiheadAttention":
            query, key, value = tensors["query"], tensors.get("key"), tensors.get("value")
            key = next(each for each in (key, value, query) if each is not None)
            tensors |= {"key": key, "value": key if value is None else value}
            return self.layer(
                **self._with_causal_masks(tensors),
                need_weights="attn_output_weights" in self.case.reads,
                average_attn_weights=self.flags.get("average_attn_weights", True),
            )
        if "Transformer" in name:
            return self.layer(**self._with_causal_masks(tensors))
        if name.startswith(("RNN", "GRU", "LSTM")):
            return self._recurrent(**tensors)
        if "output_size" in tensors:
            axes, like = int(name[-2]), tensors.pop("output_size")
            return self.layer(*tensors.values(), output_size=[like.shape[axis] for axis in range(-axes, 0)])
        if name == "EmbeddingBag":
            return self.layer(**tensors)
        if name == "AdaptiveLogSoftmaxWithLoss":
            return self._adaptive_softmax(tensors)
        if name == "SoftMarginLoss":
            tensors["target"] = tensors["target"].detach()
        for param, values in self.class_weights.items():
            self.layer.register_buffer(param, values.to(tensors["input"].dtype), persistent=False)
        return self.layer(*tensors.values())

    def _recurrent(self, input, h_0=None, c_0=None, lengths=None):
        has_pair = self.case.type.startswith("LSTM") and (h_0 is not None or c_0 is not None)
        state = (h_0, c_0) if has_pair else h_0
        if lengths is None:
            return self.layer(input, state)
        batch_first = self.layer.batch_first
        self.layer.check_input(input, None)  # Packed, an input of the wrong width can crash torch.
        output, state = self.layer(rnn.pack_padded_sequence(input, lengths, batch_first, enforce_sorted=False), state)
        return rnn.pad_packed_sequence(output, batch_first, total_length=input.size(int(batch_first)))[0], state

    def _adaptive_softmax(self, tensors):
        x = tensors["input"]
        scored = (
            (None, None) if self.case.reads == ("log_prob",) and len(tensors) == 1 else self.layer(*tensors.values())
        )
        return (*scored, self.layer.log_prob(x) if x.dim() != 1 else self.layer.log_prob(x[None])[0])

    def _with_causal_masks(self, tensors):
        """Each causal flag becomes the mask that it stands for, with no hint to torch."""
        own_mask = {"MultiheadAttention": "attn_mask", "TransformerEncoder": "mask"}.get(self.case.type, "src_mask")
        meanings = {
            "is_causal": (own_mask, "query", "key") if "query" in tensors else (own_mask, "src", "src"),
            "src_is_causal": ("src_mask", "src", "src"),
            "tgt_is_causal": ("tgt_mask", "tgt", "tgt"),
            "memory_is_causal": ("memory_mask", "tgt", "memory" if "memory" in tensors else "src"),
        }
        for flag, (port, rows, columns) in meanings.items():
            if self.flags.get(flag):
                axis = int(bool(self.case.params.get("batch_first")) and tensors[rows].dim() == 3)
                future = torch.arange(tensors[rows].size(axis))[:, None] < torch.arange(tensors[columns].size(axis))
                mask = tensors.get(port, future)
                if mask.shape[-2:] != future.shape:
                    raise ValueError(f"{port} does not fit")
                tensors[port] = mask.masked_fill(future, True if mask.dtype == torch.bool else -torch.inf)
        return tensors


def flatten(result):
    return [leaf for part in result for leaf in flatten(part)] if isinstance(result, tuple | list) else [result]


def run_both_ways(module, call, tensors):
    """The results in training and then in evaluation. A backward pass must run too."""
    results = []
    for training in (True, False):
        fresh = {port: t.clone().requires_grad_(t.is_floating_point()) for port, t in tensors.items()}
        torch.default_generator.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            outputs = flatten(call(module.train(training), fresh))
            if training and (sums := [output.sum().float() for output in outputs if output.requires_grad]):
                sum(sums).backward()
        results += [output.detach() for output in outputs]
    return results
