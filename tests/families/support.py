"""A family against transformers: one tiny config goes through both, and all that a user could compare must agree."""

import copy
import json
import logging
import random
import warnings

import torch
import transformers
from safetensors.torch import load_file

from modelkiln import torch_compat
from tests.backends.support import build
from tests.support import analysed, module_of

transformers.logging.set_verbosity(logging.ERROR)
transformers.logging.disable_progress_bar()


def draws(name, count):
    """A seeded generator for each case, so that one case can be run alone."""
    return [random.Random(f"{name} {number}") for number in range(count)]


def reference(config, **options):
    """transformers' model of a config.json's data, with its own first weights."""
    data = copy.deepcopy(config)
    parsed = transformers.CONFIG_MAPPING[data["model_type"]].from_dict(data)
    torch.manual_seed(0)
    return getattr(transformers, config["architectures"][0])._from_config(parsed, **options).eval()


def as_saved(model):
    """The config as this version of transformers writes it."""
    return json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}


def perturbed(model, std=0.1):
    """With no weight left at zero or one, which would hide a missing bias or scale."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for tensor in {id(each): each for each in model.state_dict(keep_vars=True).values()}.values():
            if tensor.is_floating_point():
                tensor.add_(torch.randn(tensor.shape, generator=generator) * std)
    return model


def plan_of(config, **options):
    """The Plan of a config of which nothing needs saying."""
    analysis = analysed(config, **options)
    assert not analysis.diagnostics, [(each.message, each.hint) for each in analysis.diagnostics]
    return analysis.plan


def padded_tokens(rng, vocab_size, length=9, pad_token_id=0, side=None):
    """Three rows, of which two are padded on one side. No other token is the padding token."""
    others = [token for token in range(vocab_size) if token != pad_token_id]
    ids = torch.tensor([rng.choices(others, k=length) for _ in range(3)])
    mask = (torch.arange(length) < torch.tensor([[length], [rng.randint(2, length - 1)], [1]])).long()
    if (side or rng.choice(["left", "right"])) == "left":
        mask = mask.flip(1)
    return {"input_ids": ids.masked_fill(mask == 0, pad_token_id or 0), "attention_mask": mask}


def named_outputs(plan, result):
    return dict(zip(plan.outputs, result if isinstance(result, tuple) else [result], strict=True))


def assert_same_results(plan, ours, theirs, inputs, *, kept=None, tolerance=1e-4):
    """Outputs and gradients. `kept` marks the positions that count, in outputs that begin with its shape."""
    actual, expected = named_outputs(plan, ours(**inputs)), theirs(**inputs)
    losses = [0, 0]
    for name, output in actual.items():
        pair = output, expected[name]
        assert output.shape == expected[name].shape, name
        if kept is not None and output.shape[: kept.ndim] == kept.shape:
            pair = tuple(each[kept.bool()] for each in pair)
        _assert_close(*pair, tolerance, name)
        weights = torch.randn(pair[0].shape, generator=torch.Generator().manual_seed(2))
        losses = [loss + (each * weights).sum() for loss, each in zip(losses, pair, strict=True)]
    for model, loss in zip((ours, theirs), losses, strict=True):
        model.zero_grad()
        loss.backward()
    parameters = dict(ours.named_parameters(remove_duplicate=False))
    gradients = {name: each.grad for name, each in theirs.named_parameters() if each.grad is not None}
    largest = max(float(each.abs().max()) for each in gradients.values() if each.numel())
    for name, parameter in theirs.named_parameters():
        assert parameters[name].requires_grad == parameter.requires_grad, name
        pair = (torch.zeros_like(each) if each.grad is None else each.grad for each in (parameters[name], parameter))
        # A gradient that is zero in theory, as a key's bias has, is rounding alone.
        _assert_close(*pair, tolerance, f"the gradient of {name}", floor=largest * 0.03)


def _assert_close(actual, expected, tolerance, name, floor=0.0):
    scale = max(float(expected.detach().abs().max()), floor) if expected.numel() else 0.0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale, msg=lambda text: f"{name}: {text}")


def assert_matches(config, inputs, *, kept=None, tolerance=1e-4, script=True, **options):
    """Keys, ties, counts, outputs, gradients and TorchScript, from the config as given and as transformers saves it."""
    theirs = perturbed(reference(config, **options))
    plan = plan_of(config)
    assert not plan.plugins
    assert plan.parameter_count == sum(each.numel() for each in theirs.parameters())
    ours = module_of(plan).eval()
    ours.load_state_dict(theirs.state_dict())
    assert _ties(ours) == _ties(theirs)
    assert_same_results(plan, ours, theirs, inputs, kept=kept, tolerance=tolerance)
    again = module_of(plan_of(as_saved(theirs))).eval()
    again.load_state_dict(theirs.state_dict())
    with torch.no_grad(), torch_compat.optimized_execution(False):
        expected = ours(**inputs)
        for other in [again, *([torch_compat.script(ours)] if script else [])]:
            torch.testing.assert_close(other(**inputs), expected, rtol=tolerance, atol=tolerance)
    return theirs


def _ties(model):
    keys = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        keys.setdefault(id(tensor), set()).add(key)
    return sorted(map(sorted, keys.values()))


def assert_same_distributions(config, folder):
    """Each seeded tensor is transformers' own constant, or has the mean and spread of the one that it draws."""
    ours = load_file(build(plan_of(config), "safetensors", folder).path)
    first = reference(config)
    torch.manual_seed(1)
    second = type(first)._from_config(first.config).state_dict()
    for key, tensor in ours.items():
        expected = first.state_dict()[key]
        if torch.equal(expected, second[key]):
            torch.testing.assert_close(tensor, expected, msg=lambda text, key=key: f"{key}: {text}")
        elif tensor.numel() > 1:
            error = 6 / tensor.numel() ** 0.5
            spread = max(float(expected.std()), float(tensor.std()))
            assert abs(float(tensor.mean() - expected.mean())) <= 1.5 * error * spread, key
            assert abs(float(tensor.std() - expected.std())) <= min(error, 0.99) * spread, key


def stored_tensors(folder):
    return {key: tensor for path in folder.glob("*.safetensors") for key, tensor in load_file(path).items()}


def assert_round_trip(kiln, config, theirs, folder):
    """Its state dict becomes the folder that `save_pretrained` writes, and each side opens the other's."""
    (spec := folder / "config.json").write_text(json.dumps(config))
    expected = theirs.state_dict()
    size_bytes = sum(each.nbytes for each in expected.values())
    kiln.compile(spec, ["huggingface"], weights=expected, output=folder / "ours", max_shard_bytes=size_bytes // 3)
    with warnings.catch_warnings(action="ignore"):
        opened, report = type(theirs).from_pretrained(folder / "ours", output_loading_info=True)
        theirs.save_pretrained(folder / "theirs", max_shard_size=size_bytes // 3)
    assert not any(report.values()), report
    torch.testing.assert_close(opened.state_dict(), expected, rtol=0, atol=0)
    torch.testing.assert_close(stored_tensors(folder / "ours"), stored_tensors(folder / "theirs"), rtol=0, atol=0)
    torch.testing.assert_close(kiln.load(folder / "theirs").state_dict(), expected, rtol=0, atol=0)
