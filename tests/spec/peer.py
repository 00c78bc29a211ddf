"""mlnode 1.1.0 as the judge of what an MLnode file means."""

import torch
from mlnode import MLnodeModel

from modelkiln_service.example_inputs import integers_below, seeded_inputs
from tests.support import module_of


def our_key(key):
    return key.replace("_layers.", "").replace("/", ".")


def example_inputs(plan):
    return seeded_inputs(plan.inputs, dict.fromkeys(plan.constraints.domains, 3), integers=integers_below(10))


def assert_same_as_mlnode(plan, file, **registries):
    torch.manual_seed(0)
    theirs = MLnodeModel.from_dict(file, **registries).build().eval()
    ours = module_of(plan).eval()
    ours.load_state_dict({_renamed(our_key(key), plan): tensor for key, tensor in theirs.state_dict().items()})
    assert plan.parameter_count == sum(parameter.numel() for parameter in theirs.parameters())
    inputs, results = example_inputs(plan), []
    for model in (ours, theirs):
        torch.manual_seed(0)  # Fractional pooling is random in eval mode too.
        with torch.no_grad():
            results.append(model(*inputs))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def _renamed(key, plan):
    for path, name in plan.renamed.items():
        if key.startswith(f"{our_key(path)}."):
            return name + key[len(path) :]
    return key
