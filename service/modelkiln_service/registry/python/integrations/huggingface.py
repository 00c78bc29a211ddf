"""Hugging Face transformers models as layers, whose ports are their inputs and the fields of their output.

Generated source makes the model from its config, written out in full, so loading it downloads nothing. Pretrained
weights are fetched by the server, and only when weights are built.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dis import opname
from traceback import walk_tb
from types import FrameType
from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from modelkiln_service import code
from modelkiln_service.catalog.component import Call, Component, InferContext, Plugin, Port
from modelkiln_service.code import Expr
from modelkiln_service.diagnostics import Code, Problem
from modelkiln_service.registry.error_summary import summary
from modelkiln_service.registry.python.argument_checks import check_arguments
from modelkiln_service.registry.python.integrations import hf_hub
from modelkiln_service.registry.python.layer import InitialWeights, Params, PythonLayer, checked, extra_version
from modelkiln_service.shapes import DType, TensorType

_CONFIG_CLASS = re.compile(r"\w+Config")
_MODEL = "A hub id or a folder that the server allows. Its weights are used."
_CONFIG = "A config class such as GPT2Config, or a hub id or a folder that the server allows. Weights are random."
# The inputs that carry a model's data. One with a decoder or a second modality needs two of them.
_DATA_INPUTS = ("decoder_input_ids", "input_ids", "pixel_values", "input_features", "input_values")
_TOKEN_AXES = {"input_ids": -1, "inputs_embeds": -2}

_CONFIGURED = code.helper(
    "_configured",
    '''
    def _configured(model, dtype, generation_config=None):
        """Gives a model its dtype and generation config, as loading it with transformers would."""
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                module.config.dtype = dtype
        if generation_config is not None:
            model.generation_config = transformers.GenerationConfig.from_dict(generation_config)
        return model
    ''',
)


class _Overridable(Params):
    model_config = ConfigDict(extra="allow")

    overrides: dict[str, Any] = Field({}, description="Fields of the config to change. Any other param is one too.")


class _Pretrained(_Overridable):
    model: str = Field(description=_MODEL)


class _Configured(_Overridable):
    config: str = Field(description=_CONFIG)


class _Either(_Overridable):
    model: str | None = Field(None, description=_MODEL)
    config: str | None = Field(None, description=_CONFIG)


class HuggingFace(PythonLayer):
    input_ports: ClassVar[tuple[Port, ...]] = (Port("input_ids"), Port("attention_mask", optional=True))
    output_ports: ClassVar[tuple[str, ...]] = ("last_hidden_state",)
    causal_lm: ClassVar[bool] = False

    architecture: dict[str, Any]
    """As `hf_architectures.describe` gives it."""
    pretrained: hf_hub.Snapshot | None

    @classmethod
    def configure(cls, params: Mapping[str, Any]) -> Component:
        version = extra_version("transformers", "hf")
        written = dict(checked(cls.params_model, params))
        named = {param: name for param in ("model", "config") if (name := written.pop(param, None)) is not None}
        if len(named) != 1:
            message = "needs either model, for pretrained weights, or config, for random ones"
            raise Problem(Code.INVALID_PARAM if named else Code.MISSING_PARAM, message)
        ((param, name),) = named.items()
        overrides = dict(sorted((written.pop("overrides") | written).items()))
        check_arguments(overrides)
        is_class = param == "config" and _CONFIG_CLASS.fullmatch(name)
        snapshot = None if is_class else hf_hub.resolve(cls.manager, name, param)
        pretrained = snapshot if param == "model" else None
        if pretrained and not pretrained.has_safetensors:
            hint = "other formats can hold code; convert the weights, and have the operator allow their folder"
            raise Problem(Code.FACTORY_NOT_ALLOWED, f"names {name}, which has no safetensors weights", hint, param)
        return cls.model_construct(
            given=named | ({"overrides": overrides} if overrides else {}),
            source=Plugin("transformers", "transformers", f"{version}+{snapshot.revision}" if snapshot else version),
            architecture=cls._architecture(snapshot.config if snapshot else name, overrides, pretrained, version),
            pretrained=pretrained,
        )

    @classmethod
    def _architecture(
        cls, base: Any, overrides: Mapping[str, Any], weights: hf_hub.Snapshot | None, version: str
    ) -> Any:
        generation, pretrained = weights.generation_config if weights else None, weights is not None

        def compute() -> object:
            from modelkiln_service.registry.python.integrations.worker import hf_architectures
            from modelkiln_service.registry.python.probe import runner

            try:
                with hf_hub.offline(), runner.quietly():
                    return hf_architectures.describe(
                        base, generation, overrides, causal_lm=cls.causal_lm, pretrained=pretrained
                    )
            except Problem:
                raise
            except Exception as error:
                raise Problem(Code.INVALID_PARAM, f"has a config that fails: {summary(error)}") from None

        key = ("architecture", version, base, generation, overrides, cls.causal_lm, pretrained)
        return cls.manager.memoise(key, compute)

    def ports(self) -> tuple[Port, ...]:
        return tuple(Port(*port) for port in self.architecture["ports"])

    def construction_code(self) -> Expr:
        return code.call(self._class(), [self._config()])

    def constructor(self, dtype: DType) -> Expr:
        generation = self.architecture["generation"]
        optional = [] if generation is None else [generation]
        return code.call(_CONFIGURED, [super().constructor(dtype), dtype, *optional])

    def forward_code(self, call: Call) -> Expr:
        # A cache of keys and values is for `generate`, and here would only hold on to memory.
        options = {"use_cache": False} if self.architecture["caches"] else {}
        return code.call(call.module, (), {**call.inputs, **options})

    def library_uncast_tensors(self, dtype: DType) -> list[str]:
        from modelkiln_service.registry.python.integrations.worker import hf_architectures
        from modelkiln_service.registry.python.probe import runner

        return hf_architectures.uncast_tensors(*runner.evaluated(code.literal([self._class(), self._config(), dtype])))

    def construction_context(self) -> AbstractContextManager[object]:
        return hf_hub.offline()

    def infer(self, context: InferContext) -> Mapping[str, TensorType]:
        tokens, positions = context.inputs.get("input_ids"), self.architecture["positions"]
        if tokens and tokens.dtype not in (DType.INT64, DType.INT32):
            message = f"wants int64 token ids, and {context.producers.get('input_ids')} gives {tokens.dtype}"
            raise Problem(Code.DTYPE_MISMATCH, message, "give the input `dtype: int64`", port="input_ids")
        for port, axis in _TOKEN_AXES.items():
            tensor = context.inputs.get(port)
            length = tensor.shape[axis] if tensor and tensor.rank >= -axis else 0
            if positions and not context.constraints.at_least(positions, length):
                message = f"has {positions} positions, and is given {length} tokens"
                raise Problem(Code.SHAPE_MISMATCH, message, port=port)
        try:
            return super().infer(context)
        except Problem as problem:
            unwired = [port.name for port in self.ports() if port.name not in context.inputs]
            if (missing := _missing_input(problem.__cause__, unwired)) is None:
                raise
            wires = ", ".join(f"{port}: ..." for port in (*context.inputs, missing))
            message = f"needs the input {missing}, and without it {problem.message}"
            hint = f"wire it by name: inputs: {{{wires}}}"
            raise Problem(Code.WRONG_INPUTS, message, hint, expected=missing) from None

    def initial_weights(self, dtype: DType, needed: Collection[str]) -> InitialWeights:
        if self.pretrained is None:
            return super().initial_weights(dtype, needed)
        from modelkiln_service.registry.python.integrations.worker import hf_checkpoints
        from modelkiln_service.registry.python.probe import runner

        with hf_hub.fetched_weights(self.manager, self.pretrained) as folder, hf_hub.offline(), runner.quietly():
            model_class, config, torch_dtype = runner.evaluated(code.literal([self._class(), self._config(), dtype]))
            weights = [weight for weight in self.weights() if weight.name in needed]
            return hf_checkpoints.read(model_class, config, folder, torch_dtype, weights)

    def _class(self) -> Expr:
        return code.imported("transformers", self.architecture["model_class"])

    def _config(self) -> Expr:
        config_class = code.imported("transformers", self.architecture["config_class"])
        return code.call(config_class, (), self.architecture["fields"])


class PretrainedModel(HuggingFace):
    """A pretrained Hugging Face model, without a task's head."""

    params_model: ClassVar[type[Params]] = _Pretrained


class ConfiguredModel(HuggingFace):
    """A Hugging Face architecture with random weights, without a task's head."""

    params_model: ClassVar[type[Params]] = _Configured


class CausalLanguageModel(HuggingFace):
    """A Hugging Face model with its language-modelling head: pretrained, or from a config with random weights."""

    params_model: ClassVar[type[Params]] = _Either
    output_ports: ClassVar[tuple[str, ...]] = ("logits",)
    causal_lm: ClassVar[bool] = True


def _missing_input(error: BaseException | None, unwired: Collection[str]) -> str | None:
    """The unwired port that explains a failed run. Every input of `forward` has a default, so only a run can tell.

    One is missing if the innermost `forward` that takes data was given none, if an attribute of None was read, or if
    the model's own `forward` rejected the call with a `raise`.
    """
    frames = [frame for frame, _ in walk_tb(error.__traceback__)] if error else []
    forwards = [frame for frame in frames if frame.f_code.co_name == "forward" and _data_arguments(frame)]
    if not forwards or not isinstance(error, ValueError | TypeError | AttributeError):
        return None
    last, arguments = frames[-1], _data_arguments(forwards[-1])
    absent = [name for name, value in arguments.items() if value is None]
    read_none = isinstance(error, AttributeError) and error.name and error.obj is None
    rejected = forwards == [last] and opname[last.f_code.co_code[last.f_lasti]] == "RAISE_VARARGS"
    is_missing = len(absent) == len(arguments) or read_none or rejected
    ports = [port for port in (*absent, *_DATA_INPUTS) if port in unwired and port in _DATA_INPUTS]
    if rejected:  # An input that is particular to this model, such as `visual_feats`, is known only by being named.
        ports += [port for port in unwired if port in re.findall(r"\w+", str(error)) and "embeds" not in port]
    return ports[0] if is_missing and ports else None


def _data_arguments(frame: FrameType) -> dict[str, object]:
    names = inspect.getargvalues(frame).args
    return {name: frame.f_locals.get(name) for name in names if name in (*_DATA_INPUTS, "inputs_embeds")}
