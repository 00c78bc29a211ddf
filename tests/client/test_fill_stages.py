"""`fill` gives each layer of a pipeline stage its own weights, wherever the layer has been put."""

import copy
import pickle
import runpy

import pytest
import torch
from torch import nn

from modelkiln import torch_compat
from tests.client.filling import TOKENS, refusal, saved_build
from tests.client.helpers import LLAMA, TINY_LLAMA, chain, linear


@pytest.fixture(scope="module")
def llama(kiln, tmp_path_factory):
    return saved_build(kiln, tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def stack(kiln, tmp_path_factory):
    spec = chain(linear("layers", 8) | {"repeat": 3})
    return saved_build(kiln, tmp_path_factory.mktemp("stack"), spec, seed=1)


def deleting(index):
    def edit(layers):
        del layers[index]
        return layers

    return edit


def replacing(stand_in):
    def edit(layers):
        layers[0] = layers[2] = stand_in
        return layers

    return edit


# Each edit of a list of four layers, and the layers that are then in it.
EDITS = {
    "del the first": (deleting(slice(2)), [2, 3]),
    "del the last": (deleting(slice(2, None)), [0, 1]),
    "del one": (deleting(1), [0, 2, 3]),
    "slice": (lambda layers: layers[1::2], [1, 3]),
    "reverse": (lambda layers: layers[::-1], [3, 2, 1, 0]),
    "None": (replacing(None), [1, 3]),
    "Identity": (replacing(nn.Identity()), [1, 3]),
    "Sequential": (lambda layers: nn.Sequential(nn.Dropout(), layers[3], layers[0]), [3, 0]),
    "ModuleDict": (lambda layers: nn.ModuleDict({"0": layers[2], "last": layers[3]}), [2, 3]),
    "a copy of a layer": (lambda layers: nn.ModuleList([layers[1], copy.deepcopy(layers[1])]), [1, 1]),
    "nothing": (lambda layers: nn.ModuleList(), []),
}


@pytest.mark.parametrize("origin", ["load", "model.py"])
@pytest.mark.parametrize(("edit", "kept"), EDITS.values(), ids=EDITS)
def test_fill_knows_which_layers_a_stage_kept(kiln, llama, origin, edit, kept):
    stage = kiln.load(llama.manifest, device="meta") if origin == "load" else runpy.run_path(llama.source)["Model"]()
    stage.model.layers = edit(stage.model.layers)
    stage = kiln.fill(copy.deepcopy(stage), llama.manifest)
    layers = [layer for layer in stage.model.layers.children() if layer.state_dict()]
    for layer, index in zip(layers, kept, strict=True):
        llama.assert_fills(layer, f"model.layers.{index}.")
    llama.assert_fills(stage.lm_head, "lm_head.")


def test_a_stage_may_be_pickled_or_scripted_first(kiln, stack):
    for convert in (lambda stage: pickle.loads(pickle.dumps(stage)), torch_compat.script):
        stage = kiln.load(stack.manifest)
        del stage.layers[0]
        stage = kiln.fill(convert(stage), stack.manifest)
        stack.assert_fills(next(stage.layers.children()), "layers.1.")


def test_stages_of_any_shape_compute_what_the_whole_does(kiln, llama):
    parts = kiln.load(llama.manifest, device="meta")
    first = nn.Sequential(parts.model.embed_tokens, *parts.model.layers[:2])
    last = copy.deepcopy(nn.Sequential(*parts.model.layers[2:], parts.model.norm, parts.lm_head))
    hidden = kiln.fill(first, llama.manifest)(TOKENS)
    assert torch.equal(kiln.fill(last, llama.manifest)(hidden), kiln.load(llama.manifest)(TOKENS))


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore")
def test_the_stages_that_torchs_pipelining_splits_off(kiln, llama):
    from torch.distributed.pipelining import SplitPoint, pipeline

    other = kiln.load(LLAMA, overrides=TINY_LLAMA | {"depth": 4}, seed=9, check_inputs=False)
    pipe = pipeline(other, (TOKENS,), split_spec={"model.layers.2": SplitPoint.BEGINNING})
    for index in range(2):
        state = kiln.fill(pipe.get_stage_module(index), llama.manifest).state_dict()
        assert f"model.layers.{2 * index}.mlp.up_proj.weight" in state
        torch.testing.assert_close(state, {key: llama.stored[key] for key in state}, rtol=0, atol=0)


def test_marks_from_another_model_count_for_nothing(kiln, llama, tmp_path):
    shallow = saved_build(kiln, tmp_path, overrides=TINY_LLAMA)
    model = kiln.load(llama.manifest, device="meta")
    del model.model.layers[:2]
    shallow.assert_fills(kiln.fill(model, shallow.manifest))


def own(layers):
    return nn.ModuleDict({"layers": layers})


def linears(count):
    return [nn.Linear(8, 8) for _ in range(count)]


@pytest.mark.parametrize(
    "layers",
    [
        lambda: nn.ModuleList(linears(3)),
        lambda: nn.ModuleList([None, *linears(1), nn.Identity()]),
        lambda: nn.ModuleDict({"0": nn.Linear(8, 8), "2": nn.Linear(8, 8)}),
        lambda: nn.Sequential(*linears(3))[1:],
    ],
)
def test_a_module_of_ones_own_is_filled_by_its_keys(kiln, stack, layers):
    state = kiln.fill(own(layers()), stack.manifest).state_dict()
    torch.testing.assert_close(state, {key: stack.stored[key] for key in state}, rtol=0, atol=0)


def test_a_short_list_of_unknown_layers_is_refused(kiln, stack):
    known = kiln.load(stack.manifest).layers
    doubtful = [
        own(nn.ModuleList(linears(2))),
        own(nn.Sequential(*linears(2), nn.ReLU())),
        own(nn.ModuleList([known[1], *linears(2)])),
        torch_compat.script(own(nn.ModuleList(linears(2)))),
    ]
    for model in doubtful:
        assert refusal(kiln, model, stack.manifest) == [
            "layers may have been renumbered, and its layers do not say which of the build's they are: "
            'start from load(device="meta"), or put nn.Identity() in the place of each layer that is left out'
        ]


def test_a_short_list_of_parameters_is_refused(kiln, tmp_path):
    spec = chain({"id": "layers", "type": "Parameter", "params": {"shape": [8]}, "repeat": 3})
    build = saved_build(kiln, tmp_path, spec, seed=1)
    whole = own(nn.ParameterList(torch.zeros(8) for _ in range(3)))
    build.assert_fills(kiln.fill(whole, build.manifest))
    assert "may have been renumbered" in refusal(kiln, own(whole.layers[1:]), build.manifest)[0]
