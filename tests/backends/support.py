"""Building a format in this process, and running each file with its own standard loader."""

import runpy
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from modelkiln import torch_compat
from modelkiln.digests import digest_of
from modelkiln_service.backends import FORMATS
from modelkiln_service.backends.job import BuildJob
from modelkiln_service.backends.verification.sizes import least_sizes, typical_sizes
from modelkiln_service.example_inputs import integers_below, seeded_inputs
from modelkiln_service.limits import Limits


class Built(NamedTuple):
    path: Path
    warnings: list


class Folder:
    """A BuildOutput that leaves the files where they are written."""

    def __init__(self, path):
        self.scratch = path
        self.files = []

    @contextmanager
    def stream(self, name, size_bytes):
        with (self.scratch / name).open("wb") as file:
            yield file
            assert file.tell() == size_bytes
        self.adopt(self.scratch / name)

    def adopt(self, path):
        self.files.append(path)

    def digest(self, name):
        return digest_of((self.scratch / name).read_bytes())


@cache
def _memoise_onnx_signatures():
    """onnxscript would parse its 500 functions' source at every export, which is half the time of a small one."""
    from onnxscript import TracedOnnxFunction

    TracedOnnxFunction.function_ir = property(cache(TracedOnnxFunction.function_ir.fget))


def build(plan, format_name, folder, limits=None, **options):
    if format_name == "onnx":
        _memoise_onnx_signatures()
    output = Folder(Path(tempfile.mkdtemp(dir=folder)))
    warnings = FORMATS[format_name].build(BuildJob(plan, limits or Limits(), **options), output)
    return Built(output.files[0], list(warnings))


def weights(plan, folder, **options):
    return load_file(build(plan, "safetensors", folder, **options).path)


def eager(plan, folder, **options):
    """model.py, as a user would run it, holding model.safetensors."""
    model = runpy.run_path(str(build(plan, "python", folder).path))["Model"]()
    stored = weights(plan, folder, **options)
    model.load_state_dict({key: stored[t.name] for t in plan.tensors for key in (t.name, *t.aliases)})
    return model.eval()


def load_onnx(path):
    import onnx
    import onnxruntime

    onnx.checker.check_model(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options)

    def run(*inputs):
        feed = {each.name: tensor.numpy() for each, tensor in zip(session.get_inputs(), inputs, strict=True)}
        results = tuple(map(torch.from_numpy, session.run(None, feed)))
        return results if len(results) > 1 else results[0]

    return run


LOADERS = {
    "torchscript": lambda path: torch_compat.load(path).eval(),
    "pt2": lambda path: torch.export.load(path).module(),
    "onnx": load_onnx,
}


def unexported_sizes(plan):
    """The least that the model allows, and some larger than those that it is exported with."""
    larger = {symbol: size + 3 for symbol, size in typical_sizes(plan).items()}
    return least_sizes(plan.constraints), plan.constraints.example(larger)


def random_inputs(plan, sizes):
    """Integers are 0 or 1, which suits tokens and masks alike; a mask keeps its first position."""
    bits = integers_below(2 if min(sizes.values(), default=2) > 1 else 1)
    inputs = seeded_inputs(plan.inputs, sizes, booleans=bits, integers=bits)
    for name, tensor in zip(plan.inputs, inputs, strict=True):
        if "mask" in name and not tensor.is_floating_point():
            tensor[..., 0] = 1
    return inputs


def assert_agrees(loaded, model, inputs, tolerance=1e-4):
    with torch.no_grad(), torch_compat.optimized_execution(False):
        torch.manual_seed(0)
        expected = model(*inputs)
        torch.manual_seed(0)
        torch.testing.assert_close(loaded(*inputs), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
