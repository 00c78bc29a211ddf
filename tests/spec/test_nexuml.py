import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.spec.helpers import SEEDS, read, refused, shown
from tests.support import analysed, built, planned


def entry(kind, params=None, keys_in=("x",), keys_out=("y",), **more):
    component = {"type": kind, "version": "1", "params": params or {}}
    return {"component": component, "keys_in": list(keys_in), "keys_out": list(keys_out), **more}


def pipeline(*entries, shape=(5, 8), **data):
    return {"pipeline": {"stages": {"S": list(entries)}}, "data": {"input_shapes": {"x": list(shape)}, **data}}


def direct(factory, *args, **routing):
    return entry("NnModule", {"factory": f"torch.nn:{factory}", "args": list(args)}, **routing)


def test_a_pipeline_keeps_its_network_and_says_what_it_leaves_out():
    analysis = analysed(SEEDS / "everything.nexuml.yaml", sizes={"B": 2})
    assert {name: tensor.shape for name, tensor in analysis.plan.outputs.items()} == {
        "mu": (2, 5),
        "logvar": (2, 5),
        "kl": (2,),
        "reconstructed": (2, 1, 12, 12),
        "logits": (2, 3),
        "score": (2,),
    }
    assert shown(analysis.diagnostics) == [
        "33: left-out: the stage Unused is in skip_pipeline_stages",
        "38: left-out: layer stages/Loss/00_ClassificationLoss is left out, since it is for training",
        "45: left-out: only the pipeline and its input shapes are read, and not training",
    ]


def test_a_read_sees_the_latest_write():
    tanh, merge = direct("Tanh", keys_out=["x"]), entry("MergeLayer", keys_in=["x", "before"])
    x = torch.randn(2, 5, 8)
    model = built(pipeline(direct("Identity", keys_out=["before"]), tanh, tanh, merge))
    assert torch.equal(model(x), torch.cat([x.tanh().tanh(), x], -2))


def test_one_module_serves_each_pair_of_keys():
    pairs = entry("LowRankProjector", {"target_dim": 2, "rank": 3}, ["x", "t"], ["a", "b"])
    plan = planned(pipeline(direct("Tanh", keys_out=["t"]), pairs))
    assert (list(plan.outputs), plan.parameter_count) == (["a", "b"], 8 * 3 + 3 * 2 + 2)


def test_a_pair_of_keys_sees_what_the_pair_before_it_wrote():
    x = torch.randn(2, 5, 8)
    model = built(pipeline(direct("Identity", keys_out=["t"]), direct("Tanh", keys_in=["x", "t"], keys_out=["t", "y"])))
    assert torch.equal(model(x), x.tanh().tanh())


def test_a_mistake_in_a_layer_hides_no_other_and_causes_none():
    shared = {"decoder_shape": "shape"}
    file = pipeline(
        entry("MyEncoder", keys_out=["h"], meta_out=shared),
        entry("ConvolutionalDecoder", {"output_shape": [1, 4, 4]}, ["h"], meta_in=shared),
        direct("Linear", 7, 3, keys_out=["z"]),
    )
    assert [found.code for found in analysed(file).diagnostics] == ["unknown-type", "shape-mismatch"]


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("LinearEncoder", {"hidden_dims": [2], "activation": "gelu"}, [nn.Linear, nn.BatchNorm1d, nn.ReLU, nn.Linear]),
        ("Linear", {"target_dim": 2, "n_layers": 2, "activation": "GELU"}, [nn.Linear, nn.Linear]),
    ],
)
def test_a_class_that_nexuml_would_not_find_is_replaced_as_there_with_a_warning(kind, params, expected):
    file = pipeline(entry(kind, params))
    assert [type(module) for module in built(file).modules() if not list(module.children())] == expected
    assert [found.code for found in read(file).diagnostics] == ["suspicious-param"]


def slaney_filters(rate, n_fft, count, low, high):
    """From a table of the scale, and by interpolation, so as to share no formula with the reader."""
    mels = np.linspace(0, 60, 60_001)
    hertz = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    edges = np.interp(np.linspace(*np.interp([low, high], hertz, mels), count + 2), mels, hertz)
    bins = np.linspace(0, rate // 2, n_fft // 2 + 1)
    peaks = 2 / (edges[2:] - edges[:-2])
    return torch.tensor(np.array([np.interp(bins, edges[n : n + 3], [0, peaks[n], 0]) for n in range(count)])).float()


@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        ((900,), {}),
        ((2, 900), {"win_length": 63, "power": 1, "pad_mode": "reflect", "normalize": True}),
        ((900,), {"n_fft": 201, "fmin": 1200, "to_db": False}),
    ],
)
def test_log_mel_energies_are_those_of_torchs_stft(shape, changes):
    given = {"sample_rate": 22050, "n_mels": 10, "n_fft": 128, "hop_length": 50, "fmin": 50, "fmax": 7000, **changes}
    x, power, length = torch.randn(3, *shape), given.get("power", 2), given.get("win_length", given["n_fft"])
    settings = {"pad_mode": given.get("pad_mode", "constant"), "return_complex": True}
    spectrum = torch.stft(x.reshape(-1, 900), given["n_fft"], 50, length, torch.hann_window(length), **settings)
    expected = slaney_filters(22050, given["n_fft"], 10, given["fmin"], 7000) @ spectrum.abs() ** power
    expected = expected.unflatten(0, (3, -1))
    if given.get("to_db", True):
        expected = 20 / power * expected.log10()
    if given.get("normalize"):
        deviation, mean = torch.std_mean(expected, [1, 2, 3], keepdim=True)
        expected = (expected - mean) / deviation
    torch.testing.assert_close(built(pipeline(entry("LMBE", given), shape=shape))(x), expected, atol=1e-3, rtol=1e-3)


STACKS = {
    "LinearEncoder": (
        {"output_dim": 3, "last_activation": True, "activation": "Tanh", "bias": False},
        lambda: [nn.Linear(40, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh()],
    ),
    "LatentRegressionHead": ({"hidden_dims": [4]}, lambda: [nn.Linear(40, 4), nn.ReLU(), nn.Linear(4, 1)]),
    "Linear": (
        {"target_dim": 3, "n_layers": 2, "hidden_dim": 4, "skip_last_activation": True}
        | {"activation": "torch.nn.GELU", "normalization": "torch.nn.LayerNorm"},
        lambda: [nn.Linear(8, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 3), nn.LayerNorm(3)],
    ),
    "Conv1dProjector": ({"target_dim": 3, "activation": "torch.nn.SiLU"}, lambda: [nn.Conv1d(8, 3, 1), nn.SiLU()]),
}


@pytest.mark.parametrize("kind", STACKS)
def test_a_dense_stack_is_the_sequential_that_nexuml_builds(kind):
    params, members = STACKS[kind]
    expected, model, x = (
        nn.Sequential(*members()).eval(),
        built(pipeline(entry(kind, params))).eval(),
        torch.randn(2, 5, 8),
    )
    prefix = f"stages.S.00_{kind}.{'head' if kind.endswith('Head') else 'model'}."
    model.load_state_dict(expected.state_dict(prefix=prefix))
    if kind == "Conv1dProjector":
        torch.testing.assert_close(model(x), expected(x.mT).mT)
    else:
        torch.testing.assert_close(model(x), expected(x if kind == "Linear" else x.flatten(1)))


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("L2Normalize", {}, lambda x: functional.normalize(x, dim=-1)),
        ("AdditiveNoise", {}, lambda x: x),
        ("LogitsToClass", {}, lambda x: x.argmax(-1).float()),
        ("TokenPool", {"skip_first": True}, lambda x: x[:, 1:].mean(1)),
        ("TokenPool", {"pooling_type": "max", "remove_dim": False}, lambda x: x.amax(1, keepdim=True)),
        ("TokenPool", {"pooling_type": "std", "dim": 2}, lambda x: x.std(2)),
        ("TokenPool", {"pooling_type": "mean_std"}, lambda x: torch.cat([x.mean(1), x.std(1)], -1)),
        ("TokenPool", {"pooling_type": "multilayer"}, lambda x: x.flatten(1)),
        ("TokenPool", {"pooling_type": "cls", "skip_first": True}, lambda x: x[:, 0]),
    ],
)
def test_a_layer_without_weights(kind, params, expected):
    x = torch.randn(2, 5, 8)
    torch.testing.assert_close(built(pipeline(entry(kind, params))).eval()(x), expected(x))


def test_an_anomaly_score_cuts_the_longer_input_short():
    x, score = torch.randn(2, 5, 8), entry("AnomalyScore", keys_in=["x", "short"], keys_out=["s"])
    short, found = built(pipeline(direct("AvgPool1d", 2, keys_out=["short"]), score))(x)
    torch.testing.assert_close(found, (x.flatten(1)[:, :20] - short.flatten(1)).square().mean(1))


def test_the_latent_is_sampled_only_in_training_and_its_kl_is_torchs():
    model = built(pipeline(entry("VariationalLatent", {"beta": 0.5}, keys_out=["z", "mu", "logvar", "kl"])))
    x = torch.randn(200, 5, 8)
    sample, mean, log_variance, kl = model(x)
    posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
    divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum(1).mean()
    torch.testing.assert_close(kl, (divergence / 2).expand(200))
    assert ((sample - mean) / posterior.scale).std().item() == pytest.approx(1, abs=0.1)
    assert torch.equal(model.eval()(x)[0], mean)


@pytest.mark.parametrize("kind", ["AttentionPool", "AttentiveStatisticsPool"])
def test_learned_pooling_ignores_the_order_of_tokens(kind):
    model, x = built(pipeline(entry(kind))), torch.randn(2, 5, 8)
    assert model(x).shape == (2, 8)
    torch.testing.assert_close(model(x), model(x.flip(1)))


@pytest.mark.parametrize(
    ("variant", "published"), [("resnet18", 11_689_512), ("resnet34", 21_797_672), ("resnet50", 25_557_032)]
)
def test_a_resnet_with_a_classifier_has_torchvisions_size(variant, published):
    backbone = entry("ResNet", {"resnet_type": variant, "cifar_stem": False}, keys_out=["x"])
    plan = planned(pipeline(backbone, entry("LatentClassificationHead"), shape=(3, 64, 64), num_classes=1000))
    assert plan.parameter_count == published
    assert "stages.S.00_ResNet.model.layer2.0.downsample.1.running_var" in {tensor.name for tensor in plan.tensors}


def test_the_input_shape_falls_back_as_in_nexuml():
    file = pipeline(entry("L2Normalize", keys_in=["features"]))
    source = {"source": {"params": {"feature_shape": [3]}}}
    for data, shape, warned in [(source, 3, False), ({"datasets": [source]}, 3, False), ({}, 128, True)]:
        reading = read({**file, "data": data})
        assert (reading.spec.inputs[0].shape, bool(reading.diagnostics)) == (("B", shape), warned)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (
            {"type_key": "LinearEncoder", "keys_in": ["x"], "keys_out": ["y"]},
            "unknown-version: the file is in NexuML's 0.1 layout, with type_key, and only the 0.2 layout is read",
        ),
        (entry("Mine"), "unknown-type: the NexuML component Mine is unknown here: its code is not part of modelkiln"),
        (entry("LMBE", {"win_length": 2000}), "invalid-param: LMBE has 2000 in win_length: it should be at most n_fft"),
        (entry("LMBE", {"use_librosa": True}), "invalid-param: LMBE has true in use_librosa: it should be False"),
        (
            entry("AnomalyScore", {"reduction": "sum"}, "xx"),
            "invalid-value: reduction must be one of mean, max, and is",
        ),
        (entry("ConvolutionalEncoder", {"strides": [2]}), "invalid-param: strides needs an entry for each of the 3"),
        (
            {**entry("L2Normalize"), "component": {"type": "L2Normalize", "eps": 1}},
            "unknown-key: eps is not a key of a component (a component's own settings go under params)",
        ),
        (
            entry("L2Normalize", keys_in=["z"]),
            "unknown-ref: layer stages/S/00_L2Normalize reads the key z, which is no",
        ),
        (entry("LinearEncoder", {"output_dims": 3}), "unknown-param: LinearEncoder has no param output_dims (did you"),
        (
            entry("LinearEncoder", {"hidden_dims": [0]}),
            "invalid-param: LinearEncoder has 0 in hidden_dims: it should be",
        ),
        (entry("Linear"), "missing-param: Linear needs the param target_dim"),
        (entry("ConvolutionalDecoder"), "missing-param: layer stages/S/00_ConvolutionalDecoder needs a decoder_shape"),
    ],
)
def test_what_cannot_be_read_says_why(layer, message):
    (found,) = refused(pipeline(layer))
    assert found.startswith(f"1: {message}")


def test_an_activation_is_looked_up_and_never_imported():
    found = analysed(pipeline(entry("LinearEncoder", {"hidden_dims": [2], "activation": "os.abort"}))).diagnostics
    assert [diagnostic.code for diagnostic in found] == ["factory-not-allowed"]
