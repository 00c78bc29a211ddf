"""Recurrent layers over a whole sequence, and the cells that take one step. An unwired state starts at zero.

`lengths` gives the number of steps in each sequence of a padded batch, in any order, from 1 to the padded length. The
results are those of `pack_padded_sequence`: the padding is never read, the output is zero there and as long as the
input, and `h_n` and `c_n` are the states at each sequence's own end. A length out of range raises an error.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar, Literal

from modelkiln_service import code
from modelkiln_service.catalog.builtin import Builtin, by_fan_in, known
from modelkiln_service.catalog.component import Call, InferContext, Layout, Port
from modelkiln_service.catalog.initialisers import Weight
from modelkiln_service.catalog.params import Count, Depth, Flag, Natural, Probability
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.shapes import Shape, TensorType, checks

_ONE_STATE = (Port("input"), Port("h_0", optional=True, also=("hx", "hidden")))
_TWO_STATES = (Port("input"), Port("h_0", optional=True), Port("c_0", optional=True))
_LENGTHS = Port("lengths", optional=True, differentiable=False)

_LSTM_STATE = code.helper(
    "_lstm_state",
    """
    def _lstm_state(h_0: torch.Tensor | None, c_0: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor] | None:
        if h_0 is not None and c_0 is not None:
            return h_0, c_0
        if h_0 is not None or c_0 is not None:
            raise ValueError("an LSTM takes both h_0 and c_0, or neither")
        return None
    """,
)
_PACK = code.helper(
    "_pack",
    '''
    def _pack(
        x: torch.Tensor, lengths: torch.Tensor | None, batch_first: bool, width: int
    ) -> nn.utils.rnn.PackedSequence:
        """Without lengths, every sequence is whole."""
        steps, batch = x.size(int(batch_first)), x.size(1 - int(batch_first))
        lengths = torch.full([batch], steps, device="cpu") if lengths is None else lengths.cpu().long()
        # torch checks none of these in a packed sequence, and may read out of bounds.
        if x.size(-1) != width or lengths.numel() != batch or bool(((lengths < 1) | (lengths > steps)).any()):
            raise ValueError(f"expected {batch} lengths from 1 to {steps}, and {width} features")
        return nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
    ''',
)
# TorchScript has no generic functions, so there is one for each type of state.
_UNPADDING = """
    def {name}(
        result: tuple[nn.utils.rnn.PackedSequence, {state}], x: torch.Tensor, batch_first: bool
    ) -> tuple[torch.Tensor, {state}]:
        output, _ = nn.utils.rnn.pad_packed_sequence(result[0], batch_first, total_length=x.size(int(batch_first)))
        return output, result[1]
    """
_UNPACK = code.helper("_unpack", _UNPADDING.format(name="_unpack", state="torch.Tensor"))
_UNPACK_LSTM = code.helper(
    "_unpack_lstm", _UNPADDING.format(name="_unpack_lstm", state="tuple[torch.Tensor, torch.Tensor]")
)


class _Recurrent(Builtin):
    input_ports: ClassVar[tuple[Port, ...]] = _ONE_STATE
    gates: ClassVar[int] = 1

    input_size: Count | None = None
    hidden_size: Count
    bias: Flag = True

    def _read(self, context: InferContext, states: Mapping[str, Shape]) -> int:
        """Checks the input's width, which it returns, and the states that are wired."""
        tensor = checks.like_weights(context)
        width = context.size_param("input_size", self.input_size, tensor.shape[-1], "input features")
        wired = [port for port in states if port in context.inputs]
        if 0 < len(wired) < len(states):
            raise Problem(Code.WRONG_INPUTS, f"has only {wired[0]}", "wire both h_0 and c_0, or neither", port=wired[0])
        for port in wired:
            checks.like_weights(context, port)
            checks.of_shape(context, port, states[port], "a first state has the shape of the last")
        return width

    def _step_weights(self, inputs: int, state: int, suffix: str = "") -> Iterator[Weight]:
        rows, initialiser = self.gates * self.hidden_size, by_fan_in(self.hidden_size)
        yield Weight(f"weight_ih{suffix}", (rows, inputs), initialiser)
        yield Weight(f"weight_hh{suffix}", (rows, state), initialiser)
        if self.bias:
            yield Weight(f"bias_ih{suffix}", (rows,), initialiser)
            yield Weight(f"bias_hh{suffix}", (rows,), initialiser)
        if state != self.hidden_size:
            yield Weight(f"weight_hr{suffix}", (state, self.hidden_size), initialiser)

    def _count_macs(self, context: InferContext, width: int) -> None:
        matrices = (weight.shape for weight in self.but(input_size=width).weights() if len(weight.shape) == 2)
        context.count_macs(*context.inputs["input"].shape[:-1], sum(rows * columns for rows, columns in matrices))

    def call(self, call: Call) -> Expr:
        return self._run(call, call.inputs["input"])

    def _run(self, call: Call, tensor: Expr) -> Expr:
        states = [call.inputs[port] for port in ("h_0", "c_0") if port in call.inputs]
        if len(states) == 2:
            may_lack = call.types["h_0"].optional or call.types["c_0"].optional
            states = [code.call(_LSTM_STATE, states) if may_lack else code.literal(tuple(states))]
        return code.call(call.module, [tensor, *states])


class _RecurrentStack(_Recurrent):
    input_ports: ClassVar[tuple[Port, ...]] = (*_ONE_STATE, _LENGTHS)
    output_ports: ClassVar[tuple[str, ...]] = ("output", "h_n")
    unpack: ClassVar[Expr] = _UNPACK

    num_layers: Depth = 1
    batch_first: Flag = False
    dropout: Probability = 0.0
    bidirectional: Flag = False

    @property
    def _state_widths(self) -> dict[str, int]:
        return {"h": self.hidden_size}

    @property
    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        batch, _, _ = checks.sequence(context, "input", batch_first=self.batch_first)
        depth = self.num_layers * len(self._directions)
        states = {name: (depth, *batch, width) for name, width in self._state_widths.items()}
        self._count_macs(context, self._read(context, {f"{name}_0": shape for name, shape in states.items()}))
        if "lengths" in context.inputs:
            checks.of_rank(context, "N, L, E" if self.batch_first else "L, N, E")
            checks.of_dtype(context, checks.INDICES, "lengths")
            checks.of_shape(context, "lengths", batch, "give one length for each sequence, and check batch_first")
        checks.warn_if_batch_is_time(context, "input", batch_first=self.batch_first)
        if self.dropout and self.num_layers == 1:
            message = "has dropout, which acts only between layers, and one layer"
            checks.warn(context, "dropout", message, "put a Dropout node after it, or raise num_layers")
            context.filled["dropout"] = 0.0
        output = (*context.inputs["input"].shape[:-1], self._state_widths["h"] * len(self._directions))
        shapes = {"output": output} | {f"{name}_n": shape for name, shape in states.items()}
        return {port: TensorType(shape, context.dtype) for port, shape in shapes.items()}

    def weights(self) -> Iterator[Weight]:
        state = self._state_widths["h"]
        for layer in range(self.num_layers):
            inputs = state * len(self._directions) if layer else known(self.input_size)
            for direction in self._directions:
                yield from self._step_weights(inputs, state, f"_l{layer}{direction}")

    def call(self, call: Call) -> Expr:
        if "lengths" not in call.inputs:
            return super().call(call)
        tensor, layout = call.inputs["input"], {"batch_first": self.batch_first}
        packed = code.call(_PACK, [tensor, call.inputs["lengths"]], layout | {"width": self.input_size})
        return code.call(self.unpack, [self._run(call, packed), tensor], layout)


class RNN(_RecurrentStack):
    """An Elman network."""

    nonlinearity: Literal["tanh", "relu"] = "tanh"


class GRU(_RecurrentStack):
    """Gated recurrent units."""

    gates = 3


class LSTM(_RecurrentStack):
    """Long short-term memory. Wire both first states, or neither."""

    input_ports = (*_TWO_STATES, _LENGTHS)
    output_ports = ("output", "h_n", "c_n")
    unpack = _UNPACK_LSTM
    gates = 4

    proj_size: Natural = 0

    def conflicts(self) -> Iterator[Problem]:
        if self.proj_size >= self.hidden_size:
            reason = f"which is not smaller than its hidden_size {self.hidden_size}"
            yield self.refuse("proj_size", reason, "lower it, or leave it out")

    @property
    def _state_widths(self) -> dict[str, int]:
        return {"h": self.proj_size or self.hidden_size, "c": self.hidden_size}

    def format_obstacle(self, format_name: str, inputs: Mapping[str, TensorType]) -> str | None:
        return "has a proj_size, which ONNX's LSTM lacks" if format_name == "onnx" and self.proj_size else None

    def layout(self, outputs: Iterable[str]) -> Layout:
        return ("output", ("h_n", "c_n"))


class _Cell(_Recurrent):
    output_ports: ClassVar[tuple[str, ...]] = ("h_1",)

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        shape = (*checks.of_rank(context, "N, features", "features").shape[:-1], self.hidden_size)
        self._count_macs(context, self._read(context, {port.name: shape for port in self.input_ports[1:]}))
        return dict.fromkeys(self.output_ports, TensorType(shape, context.dtype))

    def weights(self) -> Iterator[Weight]:
        return self._step_weights(known(self.input_size), self.hidden_size)


class RNNCell(_Cell):
    """One step of an Elman network."""

    nonlinearity: Literal["tanh", "relu"] = "tanh"


class GRUCell(_Cell):
    """One step of a GRU."""

    gates = 3


class LSTMCell(_Cell):
    """One step of an LSTM. Wire both states, or neither."""

    input_ports = _TWO_STATES
    output_ports = ("h_1", "c_1")
    gates = 4
