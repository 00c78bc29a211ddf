"""Run by torchrun, with a folder that holds jobs.pt. It writes what went wrong in each job.

The four ranks are two tensor-parallel pairs, which take turns at the jobs that need only one.
"""

import copy
import json
import os
import re
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import MethodType

import pytest
import torch
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from modelkiln import Client, InvalidRequestError, tensor_parallel_plan
from modelkiln.tensor_parallel.one_rank import as_one_rank

BY_HAND = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj"], ColwiseParallel),
    **dict.fromkeys(["o_proj", "down_proj"], RowwiseParallel),
    "qkv_proj": ColwiseParallel,
}


def parallel(model):
    return parallelize_module(model, mesh["tp"], tensor_parallel_plan(model))


def shard(model):
    for layer in (layer for each in list(model.modules()) if isinstance(each, nn.ModuleList) for layer in each):
        fully_shard(layer, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])


def perturb(model):
    """A bias of zero would hide that it is added twice."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator) * 0.1
            if isinstance(parameter, DTensor):
                noise = distribute_tensor(noise, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.add_(noise)
    return model.eval()


def perturbed(digest):
    return perturb(kiln.load(digest))


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def step(model, inputs):
    """The outputs, and every parameter's gradient."""
    outputs, generator = model(*inputs), torch.Generator().manual_seed(2)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    sum((each * torch.randn(each.shape, generator=generator)).sum() for each in outputs).backward()
    gradients = {key: full(parameter.grad) for key, parameter in model.named_parameters()}
    return {f"output {index}": each.detach() for index, each in enumerate(outputs)} | gradients


def assert_same(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        # Some gradients, such as a key's bias's, are zero but for rounding.
        scale = max(value.abs().max().item(), 0.1) if value is not None and value.numel() else 1
        torch.testing.assert_close(actual[key], value, rtol=0, atol=tolerance * scale, msg=f"{key}: {{}}".format)


def tensors_of(model):
    return {key: full(each.detach()) for key, each in (*model.named_parameters(), *model.named_buffers())}


def filled(digest, inputs):
    """Split on meta and then filled. The weights are then perturbed, in both models alike."""
    whole = kiln.load(digest)
    model = kiln.fill(parallel(kiln.load(digest, device="meta")), digest)
    assert_same(tensors_of(model), tensors_of(whole), tolerance=0)
    simulated = as_one_rank(copy.deepcopy(whole), mesh["tp"].size())
    assert_same(step(perturb(model), inputs), step(perturb(whole), inputs))
    shapes = [each.to_local().shape for each in model.parameters()]
    assert sum(map(torch.Size.numel, shapes)) < sum(each.numel() for each in whole.parameters())
    assert mesh["tp"].get_local_rank() or shapes == [each.shape for each in simulated.parameters()]


def loaded(digest, inputs):
    """Also with no gradients, on a batch of one."""
    whole = perturbed(digest)
    model, first = parallel(copy.deepcopy(whole)), [each[:1] for each in inputs]
    with torch.inference_mode():
        torch.testing.assert_close(model(*first), whole(*first), rtol=1e-4, atol=1e-4)
    assert_same(step(model, inputs), step(whole, inputs))


def wrapped(digest, inputs):
    whole = perturbed(digest)
    model = copy.deepcopy(whole)
    apply_activation_checkpointing(model, check_fn=lambda module: hasattr(module, "self_attn"))
    assert_same(*(dict(enumerate(step(each, inputs).values())) for each in (parallel(model), whole)))


def patched(digest, inputs):
    """The norm that the heads share has a `forward` of its own, under either kind of plan."""
    whole = perturbed(digest)
    for layer in whole.model.layers:
        layer.self_attn.q_norm.forward = MethodType(doubled, layer.self_attn.q_norm)
    models = parallel(copy.deepcopy(whole)), split_by_hand(whole)
    expected = step(whole, inputs)
    for model in models:
        assert_same(step(model, inputs), expected)


def doubled(module, *args):
    return 2 * type(module).forward(module, *args)


def cached_by_hand(digest, inputs):
    whole, (tokens, past) = perturbed(digest), inputs
    model, own = split_by_hand(whole), past.chunk(2, 3)[mesh["tp"].get_local_rank()]
    torch.testing.assert_close(model(tokens, own)[0], whole(tokens, past)[0], rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="attention has 1 key heads, and a past_key with 2"):
        model(tokens, past)


def on_all_ranks(digest, inputs):
    whole, line = perturbed(digest), init_device_mesh("cpu", (distributed.get_world_size(),))
    model = copy.deepcopy(whole)
    assert_same(step(parallelize_module(model, line, tensor_parallel_plan(model)), inputs), step(whole, inputs))


def split_by_hand(whole, borrowed=None):
    model = copy.deepcopy(whole)
    names = {key: key.rpartition(".")[2] for key, module in model.named_modules() if isinstance(module, nn.Linear)}
    plan = {key: BY_HAND[name]() for key, name in names.items() if name in BY_HAND}
    plan |= {key: style for key, style in tensor_parallel_plan(model).items() if borrowed and re.search(borrowed, key)}
    return parallelize_module(model, mesh["tp"], plan)


def by_hand(digest, inputs, fsdp=False):
    whole = perturbed(digest)
    model = split_by_hand(whole)
    if fsdp:
        shard(model)
    for _ in range(2):
        assert_same(step(model, inputs), step(whole, inputs))


def by_hand_with_the_rest(digest, inputs):
    whole = perturbed(digest)
    with pytest.raises(InvalidRequestError, match=r"q_norm is among split layers"):
        split_by_hand(whole, borrowed="^$")
    model = split_by_hand(whole, borrowed="^$|[qk]_norm")
    assert_same(step(model, inputs), step(whole, inputs))
    norms = [full(nn.utils.clip_grad_norm_(each.parameters(), 1)) for each in (model, whole)]
    torch.testing.assert_close(*norms)


def fails_by_hand(digest, inputs):
    with pytest.raises(RuntimeError, match=r"size|shape"):
        split_by_hand(perturbed(digest))(*inputs)


def fused_by_hand(digest, inputs):
    whole = perturbed(digest)
    plan = {"blocks.*.attn.qkv": ColwiseParallel(), "blocks.*.attn.proj": RowwiseParallel()}
    with pytest.raises(ValueError, match="is 3 fused projections, which ColwiseParallel cuts in the wrong places"):
        parallelize_module(copy.deepcopy(whole), mesh["tp"], plan)(*inputs)
    gathered = {"blocks.*.attn.qkv": ColwiseParallel(output_layouts=Replicate())}
    assert_same(step(parallelize_module(copy.deepcopy(whole), mesh["tp"], gathered), inputs), step(whole, inputs))


def one_layer(digest, inputs):
    whole = perturbed(digest)
    model = copy.deepcopy(whole)
    parallel(model.model.layers[1])
    assert isinstance(model.model.layers[1].self_attn.q_proj.weight, DTensor)
    assert_same(step(model, inputs), step(whole, inputs))


def recomputed(digest, inputs):
    whole = perturbed(digest)
    model = parallel(copy.deepcopy(whole))
    for layer in model.model.layers:
        layer.forward = lambda *args, forward=layer.forward: checkpoint(forward, *args, use_reentrant=False)
    assert_same(step(model, inputs), step(whole, inputs))


def autocast(digest, inputs):
    whole = perturbed(digest)
    model = parallel(copy.deepcopy(whole))
    with torch.autocast("cpu"):
        assert_same(step(model, inputs), step(whole, inputs), tolerance=0.1)


def one_expert(digest, inputs):
    """Every token chooses experts 0 and 1, so the second rank has no rows."""
    whole = perturbed(digest)
    for layer in whole.model.layers:
        layer.mlp.router.bias.data[:2] += 100
    assert_same(step(parallel(copy.deepcopy(whole)), inputs), step(whole, inputs))


def trained(digest, inputs, fsdp=False):
    """With clipping and foreach, each of which takes all parameters in one call."""
    whole, model = kiln.load(digest).eval(), parallel(kiln.load(digest, device="meta"))
    if fsdp:
        shard(model)
    kiln.fill(model, digest).eval()
    own = [each.chunk(2)[mesh["dp"].get_local_rank()] for each in inputs] if fsdp else inputs
    results = []
    for each, batch in (model, own), (whole, inputs):
        optimizer, norms = torch.optim.AdamW(each.parameters(), lr=0.01, eps=1e-3, foreach=True), []
        for _ in range(2):
            optimizer.zero_grad()
            each(*batch).sin().mean().backward()
            norms.append(full(nn.utils.clip_grad_norm_(each.parameters(), 0.05)))
            optimizer.step()
        state = get_model_state_dict(each, options=StateDictOptions(full_state_dict=True))
        results.append(state | {"norms": torch.stack(norms)})
    assert_same(*results)


def drawing(digest, inputs):
    """The ranks' generators differ, and the results are those of one process with the first rank's."""
    whole = perturbed(digest).train()
    model = parallel(copy.deepcopy(whole))
    torch.manual_seed(mesh["tp"].get_local_rank())
    actual = step(model, inputs)
    torch.manual_seed(0)
    assert_same(actual, step(whole, inputs))


def drawing_on_shards(digest, inputs):
    model = parallel(perturbed(digest).train())
    torch.manual_seed(distributed.get_rank())
    results = [None, None]
    distributed.all_gather_object(results, step(model, inputs), mesh["tp"].get_group())
    assert_same(*results, tolerance=0)


def refusals(digest, inputs):
    model = kiln.load(digest, device="meta")
    with pytest.raises(InvalidRequestError, match=r"a mesh of one axis"):
        parallelize_module(model, mesh, tensor_parallel_plan(model))
    untied = {key: style for key, style in tensor_parallel_plan(model).items() if key != "lm_head"}
    with pytest.raises(InvalidRequestError, match=r"split tied weights alike"):
        parallelize_module(model, mesh["tp"], untied)
    model = parallel(kiln.load(digest))
    with pytest.raises(InvalidRequestError, match=r"parallelised already"):
        parallel(model)
    for token in -1, model.model.embed_tokens.num_embeddings:
        with pytest.raises(IndexError):
            model(torch.tensor([[0, token]]))
    model = kiln.load("llama", device="meta")
    with pytest.raises(InvalidRequestError, match=r"^[39] (\w+ )*heads do not divide among 2 ranks"):
        parallel(model)
    assert not any(isinstance(each, DTensor) for each in model.parameters())


trained_under_fsdp, by_hand_under_fsdp = partial(trained, fsdp=True), partial(by_hand, fsdp=True)

folder = Path(sys.argv[1])
distributed.init_process_group("gloo", timeout=timedelta(seconds=120))
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
on_two, on_four = torch.load(folder / "jobs.pt")
failures = {}
with Client() as kiln:
    for check, name, *arguments in [*on_two[mesh["dp"].get_local_rank() :: 2], *on_four]:
        try:
            failures[f"{check} {name}"] = globals()[check](*arguments)
        except (Exception, pytest.fail.Exception):
            failures[f"{check} {name}"] = traceback.format_exc()
(folder / f"{distributed.get_rank()}.json").write_text(json.dumps(failures))
distributed.destroy_process_group()
os._exit(0)  # As in examples/train_fsdp.py: gloo's threads can abort an interpreter that is shutting down.
