"""Other people's architectures, made tiny, with the inputs that they run on."""

import copy
import inspect
import re
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_MAPPING
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from tests.capture.tiny_configs import LEVELS, tiny_config, usable_config

MAX_PARAMETERS = 60_000_000
LONG = 300
TRANSFORMERS = sorted(MODEL_MAPPING_NAMES)

_PIXELS = ("pixel_values", "pixel_values_videos")
_NEEDS_VALUES = re.compile(r"meta tensor|Meta kernel|[Mm]eta'? (backend|device)|device meta|data-independent|data-dep")
_NEEDS_INPUT = re.compile(r"NoneType|`None`|not-None|missing \d required|specify|is required")


@dataclass
class Architecture:
    model: nn.Module
    inputs: dict
    """As in a spec. A size is a symbol only if the model runs at several values of it."""
    sizes: dict
    """Values of the symbols at which it runs."""
    runs_at: list
    """Other such values."""
    runs_long: bool = False
    """Whether it runs on a sequence of `LONG` tokens."""


class LeftOut(Exception):
    """The model does not run on token ids alone, or on pixels alone. Its arguments are a reason and the details."""


class NotShrunk(Exception):
    """No tiny config works, but the default one does, or may."""


def from_transformers(name):
    try:
        config_class = CONFIG_MAPPING[name]
        kind = MODEL_MAPPING[config_class]
        kind = kind[0] if isinstance(kind, tuple) else kind
        parameters = inspect.signature(kind.forward).parameters
    except Exception as error:
        raise LeftOut("it cannot be imported", first_line(error)) from error
    if not {"input_ids", *_PIXELS} & set(parameters):
        raise LeftOut("it takes neither token ids nor pixels", ", ".join(list(parameters)[1:4]))
    failures = []
    for level in LEVELS:
        try:
            config = tiny_config(config_class, level)
            return _with_inputs(_allocated(lambda: kind(config)), _candidates(parameters, config))  # noqa: B023
        except Exception as error:
            failures.append(f"{level}: {first_line(error)}")
            if _NEEDS_INPUT.search(str(error)):
                break
    _check_default(kind, config_class, parameters, failures[0])
    raise NotShrunk("; ".join(failures))


def _check_default(kind, config_class, parameters, tiny_failure):
    """Raises LeftOut only if the default config, on the meta device, does not build or asks for another input."""
    with torch.device("meta"):
        try:
            config = usable_config(config_class)
            model = kind(config).to(torch.bfloat16).eval()  # The one dtype in which experts' kernels run on meta.
        except Exception as error:
            reason = "it needs another library" if isinstance(error, ImportError) else "its default config is broken"
            raise LeftOut(reason, first_line(error)) from error
        shapes, errors = _first_to_run(model, _candidates(parameters, config), torch.bfloat16)
    if not shapes:
        failure = tiny_failure if _NEEDS_VALUES.search(str(errors[0])) else first_line(errors[0])
        if _NEEDS_INPUT.search(failure):
            raise LeftOut("it needs other inputs too", failure)


def timm_models():
    """The name of one small model from each of timm's modules."""
    timm = _import_timm()
    words = ["zepto", "atto", "femto", "pico", "nano", "xxs", "xxt", "xs", "tiny", "_t", "mini", "small", "_s", "0"]

    def size(name):
        return next((at for at, word in enumerate(words) if word in name), len(words))

    return [min(timm.list_models(module=module), key=size) for module in timm.list_modules()]


def from_timm(name):
    timm, failures = _import_timm(), []
    for options in ({"img_size": 64}, {}):
        try:
            model = _allocated(lambda: timm.create_model(name, num_classes=10, **options), 2 * MAX_PARAMETERS)  # noqa: B023
            channels, side, _ = model.pretrained_cfg["input_size"]
            image = next(iter(inspect.signature(model.forward).parameters))
            candidates = [{image: [2, channels, each, each]} for each in (64, 96, 128, side)]
            shallow = _shallower(_copied(model))
            return _with_inputs(shallow if _first_to_run(shallow, candidates)[0] else model, candidates)
        except Exception as error:
            failures.append(first_line(error))
    raise NotShrunk("; ".join(failures))


def _shallower(model):
    """Drops each block of a sequence that follows two of its own form."""
    for sequence in [each for each in model.modules() if type(each) in (nn.Sequential, nn.ModuleList)]:
        forms = [(type(block), [each.shape for each in block.parameters()]) for block in sequence]
        for at in reversed(range(2, len(forms))):
            if forms[at][1] and forms[at] == forms[at - 1] == forms[at - 2]:
                del sequence[at]
    return model


def _copied(model):
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def _import_timm():
    """PyPI's torchvision cannot load its kernels beside a CPU build of torch. timm's models use none of them."""
    try:
        import timm
    except RuntimeError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
        import timm
    return timm


def first_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _allocated(build, most=MAX_PARAMETERS):
    count = 0
    # A few constructors read their tensors' values.
    with suppress(NotImplementedError), torch.device("meta"):
        count = sum(each.numel() for each in build().parameters())
    if count > most:
        raise MemoryError(f"{count:,} parameters")
    torch.manual_seed(0)
    return build().eval()


def _candidates(parameters, config):
    """Shapes of inputs to try in turn."""
    if "input_ids" in parameters:
        for length in (7, 16, 64):
            yield {"input_ids": [2, length]}
            if "decoder_input_ids" in parameters:
                yield {"input_ids": [2, length], "decoder_input_ids": [2, length - 2]}
    vision = getattr(config, "vision_config", None) or config
    vision = vision if hasattr(vision, "image_size") else getattr(vision, "backbone_config", None) or vision
    side = getattr(vision, "image_size", None) or getattr(vision, "img_size", None) or getattr(vision, "crop_size", 224)
    own = [side, side] if isinstance(side, int) else list(side)[-2:]
    channels, frames = getattr(vision, "num_channels", None) or 3, getattr(vision, "num_frames", 4)
    for name in (each for each in _PIXELS if each in parameters):
        for axes in ([channels], [frames, channels]):
            for sides in (
                (own, [64, 64]) if max(own) <= 96 or hasattr(vision, "window_size") else ([64, 64], [128, 128], own)
            ):
                yield {name: [2, *axes, *sides]}


def _failure(model, shapes, dtype=torch.float32):
    """What the model raises on inputs of these shapes, if anything."""
    inputs = {
        name: torch.randint(3, 20, shape) if name.endswith("_ids") else torch.randn(shape, dtype=dtype)
        for name, shape in shapes.items()
    }
    try:
        with torch.no_grad():
            _copied(model)(**inputs)  # A call may change it.
    except Exception as error:
        return error
    return None


def _first_to_run(model, candidates, dtype=torch.float32):
    """Those shapes, or None, and the errors of the others."""
    errors, too_few = [], set()
    for shapes in (each for each in candidates if tuple(each) not in too_few):
        if (error := _failure(model, shapes, dtype)) is None:
            return shapes, errors
        errors.append(error)
        if _NEEDS_INPUT.search(str(error)):
            too_few.add(tuple(shapes))
    return None, errors


def _with_inputs(model, candidates):
    shapes, errors = _first_to_run(model, candidates)
    if not shapes:
        raise errors[0]
    return _with_symbols(model, shapes)


def _with_symbols(model, shapes):
    """Names each axis that the model lets change. S is the side of an image that must be square."""
    first, *others = shapes
    axes = {"B": [(name, 0) for name in shapes]}
    if first.endswith("_ids"):
        axes |= {"T": [(first, 1)], "U": [(name, 1) for name in others]}
    else:
        axes |= {"H": [(first, -2)], "W": [(first, -1)], "S": [(first, -2), (first, -1)]}

    def put(target, places, value):
        target = {name: list(shape) for name, shape in target.items()}
        for name, axis in places:
            target[name][axis] = value
        return target

    named, sizes, changes = shapes, {}, []
    for symbol, places in axes.items():
        if places and all(isinstance(named[name][axis], int) for name, axis in places):
            size = shapes[places[0][0]][places[0][1]]
            values = (1, 3) if symbol == "B" else (2 * size,)
            if runs := [{symbol: each} for each in values if _failure(model, put(shapes, places, each)) is None]:
                named, sizes[symbol] = put(named, places, symbol), size
                changes += runs
    dtype = "int64" if first.endswith("_ids") else "float32"
    inputs = {name: {"shape": shape, "dtype": dtype} for name, shape in named.items()}
    runs_long = "T" in sizes and _failure(model, put(put(shapes, axes["B"], 1), axes["T"], LONG)) is None
    return Architecture(model, inputs, sizes, [sizes | change for change in changes], runs_long)
