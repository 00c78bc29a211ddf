"""PyTorch Geometric's convolutions and whole networks, as layers of the role `graph_conv`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field, PositiveInt

from modelkiln_service import code
from modelkiln_service.catalog.component import Component, Plugin
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.registry.python.argument_checks import check_arguments
from modelkiln_service.registry.python.layer import Params, PythonLayer, checked, extra_version
from modelkiln_service.shapes import Shape

_MODULE = "torch_geometric.nn"

# Those that run on features and an edge list alone.
CONVOLUTIONS = (
    *("ARMAConv", "ChebConv", "ClusterGCNConv", "EGConv", "FeaStConv", "FiLMConv", "GATConv", "GATv2Conv", "GCNConv"),
    *("GENConv", "GINConv", "GeneralConv", "GraphConv", "LEConv", "MFConv", "PNAConv", "ResGatedGraphConv"),
    *("SAGEConv", "SGConv", "SSGConv", "SuperGATConv", "TAGConv", "TransformerConv"),
)
_HEADS_ARE_JOINED = ("GATConv", "GATv2Conv", "SuperGATConv", "TransformerConv")
_PNA_DEFAULTS = {
    "aggregators": ["mean", "min", "max", "std"],
    "scalers": ["identity", "amplification", "attenuation"],
    "deg": [0, 1],
}


class _Widths(Params):
    in_dim: PositiveInt = Field(description="The input's width. It follows from the input.")
    out_dim: PositiveInt = Field(description="The output's whole width, whatever the heads.")


class _Gcn(_Widths):
    improved: bool = False
    add_self_loops: bool | None = None
    normalize: bool = True
    bias: bool = True


class _Sage(_Widths):
    aggr: str | list[str] = "mean"
    normalize: bool = False
    root_weight: bool = True
    project: bool = False
    bias: bool = True


class _Attentive(_Widths):
    heads: PositiveInt = 1
    concat: bool = Field(True, description="Whether the heads share out `out_dim`, or are averaged.")
    dropout: float = Field(0.0, ge=0, le=1)
    bias: bool = True


class _Gat(_Attentive):
    negative_slope: float = 0.2
    add_self_loops: bool = True
    residual: bool = False


class _GatV2(_Gat):
    share_weights: bool = False


class _TransformerConv(_Attentive):
    beta: bool = False
    root_weight: bool = True


class _Gin(_Widths):
    hidden_dim: PositiveInt | None = Field(None, description="The width within its two-layer MLP; `out_dim` if null.")
    eps: float = 0.0
    train_eps: bool = False


class _AnyConvolution(_Widths):
    """Any other param goes to the class's constructor."""

    model_config = ConfigDict(extra="allow")

    layer: str = Field(description="A class of torch_geometric.nn.", json_schema_extra={"enum": list(CONVOLUTIONS)})


class _Network(_Widths):
    """Any other param goes to the class's constructor. PNA's `deg` is a list: how many nodes have each in-degree."""

    model_config = ConfigDict(extra="allow")

    model: Literal["GCN", "GraphSAGE", "GAT", "GIN", "PNA", "EdgeCNN"]
    hidden_dim: PositiveInt | None = Field(None, description="`out_dim` if null.")
    num_layers: int = Field(2, ge=1, le=1024)
    dropout: float = Field(0.0, ge=0, le=1)


class Geometric(PythonLayer):
    class_name: ClassVar[str | None] = None
    is_worth_tracing: ClassVar[bool] = False
    """Its shape is its role's, at any number of nodes and edges."""

    @classmethod
    def configure(cls, params: Mapping[str, Any]) -> Component:
        source = Plugin("torch-geometric", _MODULE, extra_version("torch-geometric", "pyg"))
        given = checked(cls.params_model, params).model_dump(mode="json", exclude_defaults=True)
        check_arguments(given)
        return cls.model_construct(given=given, source=source)

    def declared_shape(self) -> Shape:
        return (*self.input_types["x"].shape[:-1], self.given["out_dim"])


class Convolution(Geometric):
    """Any of PyTorch Geometric's convolutions that needs only features and an edge list."""

    params_model: ClassVar[type[Params]] = _AnyConvolution

    def construction_code(self) -> Expr:
        options = dict(self.given)
        name, in_dim, out_dim = self.class_name or options.pop("layer"), options.pop("in_dim"), options.pop("out_dim")
        if name not in CONVOLUTIONS:
            message = f"has layer {name!r:.80}, which is not one of the convolutions that this server offers"
            hint = suggest(name, CONVOLUTIONS) or "`modelkiln registry show pyg` lists them"
            raise Problem(Code.INVALID_PARAM, message, hint, "layer")
        if name == "GINConv":
            template = "nn.Sequential(nn.Linear(first, hidden), nn.ReLU(), nn.Linear(hidden, last))"
            mlp = code.expr(template, first=in_dim, hidden=options.pop("hidden_dim", out_dim), last=out_dim)
            return code.call(code.imported(_MODULE, name), [mlp], options)
        heads = options.get("heads", 1) if name in _HEADS_ARE_JOINED and options.get("concat", True) else 1
        if not isinstance(heads, int) or heads < 1 or out_dim % heads:
            message = f"has out_dim {out_dim}, which {heads!r:.80} heads cannot share equally"
            raise Problem(Code.INVALID_PARAM, message, "out_dim is the width of all the heads together", "heads")
        return _constructor(name, [in_dim, out_dim // heads], options)


class Network(Geometric):
    """One of PyTorch Geometric's whole networks: GCN, GraphSAGE, GAT, GIN, PNA or EdgeCNN."""

    params_model: ClassVar[type[Params]] = _Network

    def construction_code(self) -> Expr:
        options = dict(self.given)
        name, in_dim, out_dim = options.pop("model"), options.pop("in_dim"), options.pop("out_dim")
        sizes = [in_dim, options.pop("hidden_dim", out_dim), options.pop("num_layers", 2), out_dim]
        return _constructor(name, sizes, options)


def _constructor(name: str, sizes: list[int], options: dict[str, Any]) -> Expr:
    if name.startswith("PNA"):
        options = _PNA_DEFAULTS | options
        # The constructor reads it, so it must have data even when the model is made on the meta device.
        options["deg"] = code.expr("torch.tensor(histogram, device='cpu')", histogram=options["deg"])
    return code.call(code.imported(_MODULE, name), sizes, options)


NAMED_CONVOLUTIONS: Mapping[str, tuple[str, type[Params]]] = {
    "pyg_gcn": ("GCNConv", _Gcn),
    "pyg_sage": ("SAGEConv", _Sage),
    "pyg_gat": ("GATConv", _Gat),
    "pyg_gatv2": ("GATv2Conv", _GatV2),
    "pyg_gin": ("GINConv", _Gin),
    "pyg_transformer": ("TransformerConv", _TransformerConv),
}
