"""What a real step holds, read from torch's CPU allocator and autograd's hooks, with nothing of the estimator."""

import weakref
from contextlib import ExitStack, nullcontext
from itertools import accumulate

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

PLAIN = (torch.Tensor, torch.nn.Parameter)


def local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def bytes_of(tensors):
    return sum(
        {local(each).untyped_storage().data_ptr(): local(each).untyped_storage().nbytes() for each in tensors}.values()
    )


def inputs_for(report, given=()):
    """Small integers suit token ids, masks and edges alike."""
    made = []
    for each in report.inputs:
        dtype = getattr(torch, each.dtype)
        values = (
            torch.randn(each.shape, dtype=dtype) if dtype.is_floating_point else torch.randint(4, each.shape).to(dtype)
        )
        if each.name == "edge_index":  # With no loops, which a layer would drop.
            values[1] += 4
        made.append(None if each.optional and each.name not in given else values)
    return made


def allocator_rise(work):
    """The most bytes that the allocator has out during `work`, above what it had before."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        work()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


class LiveTensors(TorchDispatchMode):
    """Adds up the storages that operators have returned, after each operator, since FSDP2 resizes some."""

    def __init__(self):
        super().__init__()
        self.storages, self.highest = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind in (DTensor, AsyncCollectiveTensor) for kind in types):
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        if made := storages_in(result) - storages_in([args, kwargs]):
            self.storages |= made
            self.highest = max(self.highest, self.total())
        return result

    def total(self):
        return sum(each.nbytes() for each in self.storages)


def storages_in(value):
    return {each.untyped_storage() for each in tree_leaves(value) if type(each) in PLAIN and each.is_cpu}


def saved_bytes(model, inputs, context=None):
    """The storages that autograd is handed, except for weights, which FSDP2 has only while their layer runs."""
    saved, weights = [], []

    def note_weights(module, *_):
        weights.extend(local(each).untyped_storage() for each in (*module.parameters(), *module.buffers()))

    hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(local(each).untyped_storage()), print)
    with ExitStack() as stack, (context or nullcontext)(), hooks:
        for module in model.modules():
            stack.enter_context(module.register_forward_pre_hook(note_weights))
        model(*inputs)
    of_weights = set(map(id, weights))
    return sum({id(each): each.nbytes() for each in saved if id(each) not in of_weights}.values())


def passes(model, report, *, loss="none", context=nullcontext, microbatches=1, given=()):
    """A function that runs a step's forward and backward passes."""

    def one_microbatch():
        inputs = inputs_for(report, given)
        with context():
            outputs = model(*inputs)
        outputs = [each for each in (outputs if isinstance(outputs, tuple) else [outputs]) if each.requires_grad]
        if loss == "cross_entropy":
            logits = outputs[0].flatten(0, -2)
            functional.cross_entropy(logits.float(), torch.zeros(len(logits), dtype=torch.int64)).backward()
        else:
            sum((each * 0.5).sum() for each in outputs).backward()

    return lambda: [one_microbatch() for _ in range(microbatches)]


def training_step(model, run_passes, optimizer=torch.optim.AdamW, expected_peak=0):
    """The sizes in a step after the first, by the estimate's names for them. `expected_peak` only saves ranks time."""
    found = {"parameter_bytes": bytes_of([*model.parameters(), *model.buffers()])}
    optimizer = optimizer([each for each in model.parameters() if each.requires_grad])

    def step():
        run_passes()
        optimizer.step()
        found["gradient_bytes"] = bytes_of(each.grad for each in model.parameters() if each.grad is not None)
        optimizer.zero_grad()

    def state_bytes():
        return bytes_of(each for state in optimizer.state.values() for each in state.values() if torch.is_tensor(each))

    if torch.distributed.is_initialized():
        above = lowest_on_a_rank(step, 1.02 * expected_peak - found["parameter_bytes"])
    else:
        step()
        above = state_bytes() + allocator_rise(step)
    return found | {"optimizer_bytes": state_bytes(), "peak_bytes": found["parameter_bytes"] + above}


def lowest_on_a_rank(step, low_enough):
    """The most that a step holds beside the weights. Each way to count it can be too high, so the lowest is taken.

    A thread of gloo's may let go of a tensor late, and under a dispatch mode autograd sums no gradients in place. The
    allocator's count has gloo's own copies.
    """
    with LiveTensors() as live:
        step()
        highs = []
        for _ in range(4):
            live.highest = 0
            step()
            highs.append(live.highest)
            torch.distributed.all_reduce(highest := torch.tensor(min(highs)), torch.distributed.ReduceOp.MAX)
            if highest <= low_enough:
                return min(highs)
    return min(*highs, live.total() + allocator_rise(step))


def inference_peak(model, report, context=nullcontext):
    def run():
        with torch.no_grad(), context():
            model.eval()(*inputs_for(report))

    return bytes_of([*model.parameters(), *model.buffers()]) + allocator_rise(run)
