"""Vision's functions in whole models: running statistics, stochastic depth, and gradients in exported files."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from modelkiln_service.plan.digest import plan_digest
from tests.backends import formula_cases
from tests.backends.support import LOADERS, build, eager
from tests.formulas.families import spectra, vision
from tests.support import analysed, built, planned

FORMATS = ["python", "torchscript", *(pytest.param(name, marks=pytest.mark.integration) for name in ("pt2", "onnx"))]
STATE = [
    {"id": "weight", "type": "Parameter", "params": {"shape": [4]}, "init": "normal"},
    {"id": "bias", "type": "Parameter", "params": {"shape": [4]}, "init": "normal"},
    {"id": "running_mean", "type": "Buffer", "params": {"shape": [4]}, "init": "normal"},
    {"id": "running_var", "type": "Buffer", "params": {"shape": [4]}, "init": "ones"},
]


def spec_of(*nodes, shape=("B", 4, "T")):
    nodes = [{"expr": node} if isinstance(node, str) else node for node in nodes]
    return {"modelkiln": 1, "inputs": {"x": {"shape": shape}}, "nodes": nodes}


def loaded(plan, format_name, folder, mode):
    if format_name == "python":
        return eager(plan, folder).train(mode == "train")
    path, warnings = build(plan, format_name, folder, mode=mode)
    assert not warnings
    file = LOADERS[format_name](path)
    return file.train(mode == "train") if format_name == "torchscript" else file


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("format_name", FORMATS)
def test_batch_norm_follows_the_mode_and_updates_its_buffers(tmp_path, format_name, mode):
    plan = planned(spec_of(*STATE, "batch_norm(x, running_mean, running_var, weight, bias, momentum=0.3)"))
    file, layer = loaded(plan, format_name, tmp_path, mode), nn.BatchNorm1d(4, momentum=0.3).train(mode == "train")
    layer.load_state_dict(eager(plan, tmp_path).state_dict(), strict=False)
    for shape in ([2, 4, 1], [1, 4, 9], [6, 4, 3], [5, 4, 2]):
        x = 3 + torch.randn(shape)
        torch.testing.assert_close(file(x), layer(x), atol=1e-3, rtol=1e-4)
    for key, tensor in file.state_dict().items() if format_name != "onnx" else ():
        torch.testing.assert_close(tensor, layer.state_dict()[key])


@pytest.mark.parametrize(("arguments", "matters"), [("", True), (", training=False", False)])
def test_the_digest_knows_whether_a_buffer_is_read_before_its_update(arguments, matters):
    update = {"id": "update", "expr": f"batch_norm(x, running_mean, running_var{arguments})"}
    read = {"id": "read", "expr": "running_mean[:, None] * 2"}
    specs = [spec_of(*STATE, *pair, "update + read") for pair in ((update, read), (read, update))]
    x = torch.randn(3, 4, 2)
    results = [(torch.manual_seed(0), built(spec)(x))[1] for spec in specs]
    assert torch.equal(*results) != matters
    assert len({plan_digest(planned(spec)) for spec in specs}) == 1 + matters


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("running_mean[:4], running_var[:4]", None),
        ("running_mean * 2, running_var, training=False", None),
        ("running_mean * 2, running_var", "computes the running_mean of batch_norm, so training may update only a"),
        ("weight, running_var", "cannot be trained through: batch_norm has no derivative for its running statistics"),
        ("None, running_var", "has only one of running_mean and running_var"),
        ("None, None, training=training", "has no running statistics to use when it is not training"),
    ],
)
def test_statistics_that_would_not_be_learned_are_reported(arguments, message):
    found = analysed(spec_of(*STATE, f"batch_norm(x, {arguments}) * sum(weight + bias + running_mean + running_var)"))
    assert [message in each.message for each in found.diagnostics] == [True] * bool(message)


@pytest.mark.parametrize("format_name", FORMATS)
def test_drop_path_drops_whole_samples_in_training_only(tmp_path, format_name):
    plan, x = planned(spec_of("drop_path(x, 0.2)")), torch.ones(4000, 4, 2)
    assert torch.equal(loaded(plan, format_name, tmp_path, "eval")(x), x)
    file = loaded(plan, format_name, tmp_path, "train")
    result = file(x).flatten(1)
    assert result.unique(dim=0).tolist() == [[0] * 8, [1.25] * 8]
    assert (result == 0).float().mean() == pytest.approx(0.2, abs=0.04)
    assert not torch.equal(file(x).flatten(1), result)


@pytest.mark.integration
def test_drop_path_drops_the_samples_that_transformers_drops():
    from transformers.models.swin.modeling_swin import SwinDropPath

    x = torch.randn(64, 4, 3)
    ours, theirs = (
        (torch.manual_seed(0), each(x))[1] for each in (built(spec_of("drop_path(x, 0.3)")), SwinDropPath(0.3))
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_large_image_is_sampled_rightly_in_half_precision(dtype):
    theta = "tensor([[[0.9, 0.3, 0.1], [-0.3, 0.9, 0]]], dtype=float32)"
    spec = spec_of(f"grid_sample(x, affine_grid({theta}, size(x)))", shape=(1, 2, "H", "W"))
    x = torch.randn(1, 2, 300, 301).to(dtype)
    grid = F.affine_grid(torch.tensor([[[0.9, 0.3, 0.1], [-0.3, 0.9, 0]]]), x.shape, False)
    expected = F.grid_sample(x.float(), grid, align_corners=False).to(dtype)
    torch.testing.assert_close(built(spec, dtype=str(dtype).removeprefix("torch."))(x), expected)


def test_a_pool_that_keeps_an_axis_computes_its_input_once():
    model, x = built(spec_of("adaptive_max_pool2d(dropout(x), [None, 1])")), torch.randn(2, 4, 5)
    ours, theirs = (
        (torch.manual_seed(0), each(x), torch.rand(1))[1:] for each in (model, lambda x: F.dropout(x).amax(-1, True))
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.integration
@pytest.mark.parametrize("format_name", ["pt2", "onnx"])
def test_a_max_pool_that_keeps_a_dynamic_axis_exports_its_indices(tmp_path, format_name):
    pool = {"id": "pool", "type": "AdaptiveMaxPool2d", "params": {"output_size": [3, None]}}
    plan = planned(spec_of(pool, shape=("B", 2, "H", "W")) | {"outputs": {"best": "pool", "places": "pool.indices"}})
    x = torch.randn(2, 2, 7, 5)
    expected = F.adaptive_max_pool2d(x, [3, None], return_indices=True)
    torch.testing.assert_close(loaded(plan, format_name, tmp_path, "eval")(x), expected)


def test_work_is_counted_as_torch_counts_it():
    from torch.utils.flop_counter import FlopCounterMode

    spec = spec_of("conv_transpose2d(x, ones([4, 3, 2, 3]), stride=2, groups=2)", shape=(2, 4, 5, 6))
    with FlopCounterMode(display=False) as counter:
        built(spec)(torch.ones(2, 4, 5, 6))
    assert 2 * planned(spec).macs == counter.get_total_flops()
    assert planned(spec_of("affine_grid(x, [5, 7, 8, 9])", shape=(5, 2, 3))).macs == 5 * 8 * 9 * 2 * 3


@pytest.mark.integration
def test_pt2_files_have_the_gradients_of_the_model(tmp_path):
    names = [name for table in (vision.TABLE, spectra.TABLE) for names in table for name in names.split()]
    formulas = [next(formula_cases.uses_of(name, 0)) for name in names]
    formulas += [f"adaptive_{kind}_pool2d(x, [None, size(x, 0)])" for kind in ("avg", "max")]
    formulas += ["adaptive_avg_pool1d(x, size(x, 1))"]
    plan = planned(formula_cases.spec_of(formulas))
    file, model = loaded(plan, "pt2", tmp_path, "eval"), eager(plan, tmp_path)
    for near in ({"B": 2, "T": 3}, {"B": 5, "T": 12}):
        inputs = formula_cases.inputs_at(plan.constraints.example(near), 1)
        floats = [each.requires_grad_() for each in inputs[:3]]
        for text, *results in zip(formulas, file(*inputs), model(*inputs), strict=True):
            ours, theirs = (
                each.requires_grad and torch.autograd.grad(each.sin().sum(), floats, None, True, materialize_grads=True)
                for each in results
            )
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3, msg=text)
