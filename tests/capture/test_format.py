"""The trace format: recorded traces keep opening, and a damaged or vast one gets one clear error."""

import json

import pytest
import torch

from fuzz.captured_modules import FOLDER, MODULES
from modelkiln_service.diagnostics import DiagnosticError
from modelkiln_service.limits import Limits
from tests.support import analysed, built


@pytest.mark.parametrize("name", MODULES)
def test_a_recorded_trace_still_gives_its_module(name):
    build, inputs = MODULES[name]
    torch.manual_seed(0)
    original, compiled = build(), built(FOLDER / f"{name}.json")
    compiled.load_state_dict(original.state_dict())
    assert _trained(compiled) == _trained(original)
    for training in (True, False) if inputs else ():
        tensors = {name: _example(**each) for name, each in inputs.items()}
        results = []
        for module in (compiled, original):
            torch.manual_seed(1)
            result = module.train(training)(**tensors)
            results.append(list(result.values() if isinstance(result, dict) else result))
        torch.testing.assert_close(*results)


def _trained(module):
    return {key for key, each in module.state_dict(keep_vars=True).items() if each.requires_grad}


def _example(shape, dtype="float32", optional=False):
    return (torch.rand([{"B": 3, "T": 5}.get(size, size) for size in shape]) * 9).to(getattr(torch, dtype))


def refusal(trace, **limits):
    with pytest.raises(DiagnosticError) as error:
        analysed(trace, limits=Limits(**limits))
    (diagnostic,) = error.value.diagnostics
    return diagnostic


def decoder(*path, value=None):
    """The seed, with one field changed."""
    owner = trace = json.loads((FOLDER / "decoder.json").read_text())
    for key in path[:-1]:
        owner = owner[key]
    if path:
        owner[path[-1]] = value
    return trace


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("steps", 0, "module"), 99, "steps[0]: it refers to modules[99], and there are 8"),
        (("steps", 0, "place"), 99, "steps[0]: it refers to places[99], and there are 6"),
        (("steps", 0, "place"), -1, "steps[0].place: Input should be greater than or equal to 0"),
        (("steps", 0, "steps", 0, "expr"), "t0 + t900", "steps[0].steps[0]: t900 is read before it is defined"),
        (("steps", 0, "steps", 0, "results"), ["t0"], "steps[0].steps[0]: t0 is defined twice"),
        (
            ("steps", 0, "steps", 0, "types"),
            [],
            "steps[0].steps[0]: a step gives a tensor for each of its types, or a number, or else is an assumption",
        ),
        (("outputs", "last"), "w3", "outputs: w3 is read before it is defined"),
        (("sizes",), {"B": 2}, 'inputs.ids.shape: "T" is not a name that sizes has'),
        (
            ("modules", 0, "paths"),
            ["a"],
            "modules[0].paths: the first module must be the root, whose one path is empty",
        ),
        (("modules", 2, "paths"), ["embed"], 'modules[2].paths[0]: "embed" is listed twice'),
        (("modules", 2, "paths"), ["other"], 'modules[3].paths[0]: no module has the path "layers"'),
        (("tensors", 1, "keys"), [], "tensors[1].keys: a tensor in the state dict needs a key"),
        (("tensors", 1, "keys"), ["layers.0.qk"], 'tensors[1].keys[0]: "layers.0.qk" is also a module\'s path'),
    ],
)
def test_a_damaged_trace_is_refused_with_the_place(path, value, message):
    assert refusal(decoder(*path, value=value)).message == f"the capture is damaged: {message}"


@pytest.mark.parametrize(
    ("key", "what"), [("a. ", 'a blank name in "a. "'), ("head", 'both the tensor "head" and "head.weight" within it')]
)
def test_keys_that_torch_allows_and_a_spec_does_not_are_refused(key, what):
    found = refusal(decoder("tensors", 1, "keys", value=[key]))
    assert (found.code, found.message) == ("not-capturable", f"the capture has {what}, which no spec can have")


def test_a_layers_weight_may_be_an_output():
    module = built(decoder("outputs", "last", value="w1"))
    assert torch.equal(module(torch.tensor([[1]]))[1], module.state_dict()["layers.0.qk.weight"])


def test_a_size_that_is_recorded_as_infinite_is_refused():
    trace = decoder("steps", 1, "value", value=float("inf"))
    trace["steps"][3]["expr"] = "unknown(n3)"
    with pytest.raises(DiagnosticError, match="Decoder has the size T, which is recorded as inf"):
        analysed(trace)


def test_unread_tensors_count_at_each_call_of_their_module():
    trace = decoder("tensors", 1, "keys", value=[f"layers.0.w{index}" for index in range(30)])
    trace["steps"] += [{"module": 3, "place": 0}] * 30
    assert "max_nodes allows 200" in refusal(trace, max_nodes=200).message


def test_a_trace_with_sorted_keys_is_refused_since_its_inputs_may_have_changed_places():
    assert refusal(json.dumps(decoder(), sort_keys=True)).message.endswith("the keys have lost their order")


def test_a_later_version_is_refused_as_such():
    found = refusal(decoder("modelkiln_capture", value=2))
    assert found.message == "the capture is in version 2 of its format, and this server reads 1"


def test_a_trace_past_a_limit_is_refused_by_its_name():
    nested = decoder()
    for _ in range(40):
        nested["steps"] = [{"module": 1, "place": 0, "steps": nested["steps"]}]
    cases = [
        ("max_spec_bytes", refusal(decoder(), max_spec_bytes=1000)),
        ("max_nodes", refusal(decoder(), max_nodes=30)),
        ("max_nodes", refusal(decoder("tensors", 1, "keys", value=list(map(str, range(99)))), max_nodes=90)),
        ("max_nesting", refusal(nested)),
        ("max_nesting", refusal(decoder("tensors", 1, "keys", value=["a." * 40 + "b"]))),
    ]
    for limit, found in cases:
        assert (found.code, limit in found.message) == ("limit-exceeded", True), found.message
