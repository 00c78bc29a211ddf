"""Run by torchrun: takes real steps under each mesh, and prints the figures of the fullest rank as JSON lines."""

import json
import os
import sys

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

import modelkiln
from tests.memory import real_steps
from tests.memory.cases import CASES


def outermost_layers(module):
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else outermost_layers(child)


def cut_llama(model, stage, stages):
    """A stage of the preset llama."""
    share = len(model.model.layers) // stages
    model.model.layers = model.model.layers[stage * share : (stage + 1) * share]
    if stage > 0:
        model.model.embed_tokens = nn.Identity()
    if stage < stages - 1:
        model.model.norm = model.lm_head = nn.Identity()


def pipelined(model, mesh, report, microbatches):
    """The passes of one step."""
    stage = PipelineStage(model, mesh.get_local_rank(), mesh.size(), torch.device("cpu"), group=mesh.get_group())
    schedule = Schedule1F1B(stage, microbatches, loss_fn=lambda output, _: (output * 0.5).sum())

    def passes():
        tokens = real_steps.inputs_for(report)[0].repeat(microbatches, 1)
        schedule.step(*[tokens] * stage.is_first, target=tokens if stage.is_last else None, return_outputs=False)

    return passes


def measure(
    kiln, expected_peak, name, sizes, mesh, overrides=None, mixed_precision=None, microbatches=1, recompute=None
):
    case = CASES[name]
    options = {"overrides": case.overrides | (overrides or {})}
    model, report = kiln.load(case.spec, **options).train(), kiln.validate(case.spec, sizes=sizes, **options)
    key = tuple(mesh.items())
    devices = MESHES[key] = MESHES.get(key) or init_device_mesh("cpu", tuple(mesh.values()), mesh_dim_names=tuple(mesh))
    if "pp" in mesh:
        cut_llama(model, devices["pp"].get_local_rank(), mesh["pp"])
    if "tp" in mesh:
        parallelize_module(model, devices["tp"], modelkiln.tensor_parallel_plan(model))
    for layer in outermost_layers(model) if recompute else ():
        layer.forward = lambda *args, forward=layer.forward: checkpoint(forward, *args, use_reentrant=False)
    if "dp" in mesh:
        policy = MixedPrecisionPolicy(mixed_precision and getattr(torch, mixed_precision), torch.float32)
        for module in [*outermost_layers(model), model]:
            fully_shard(module, mesh=devices["dp"], mp_policy=policy)
    if "pp" in mesh:
        return real_steps.training_step(
            model, pipelined(model, devices["pp"], report, microbatches), expected_peak=expected_peak
        )
    passes = real_steps.passes(model, report, microbatches=microbatches)
    found = real_steps.training_step(model, passes, expected_peak=expected_peak)
    return found | {"activation_bytes": real_steps.saved_bytes(model, real_steps.inputs_for(report))}


MESHES = {}

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    with modelkiln.Client() as kiln:
        for job in json.loads(sys.argv[1]):
            gathered = [None] * distributed.get_world_size()
            distributed.all_gather_object(gathered, measure(kiln, **job))
            if distributed.get_rank() == 0:
                print(json.dumps(max(gathered, key=lambda each: each["peak_bytes"])), flush=True)
    distributed.barrier()
    os._exit(0)  # As in examples/train_fsdp.py.
