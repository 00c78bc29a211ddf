"""What an estimate assumed, in sentences for people."""

from __future__ import annotations

from modelkiln_service.memory.fake_model import FakeModel, has_lstm
from modelkiln_service.memory.spans import Run
from modelkiln_service.plan.model import Plan


def assumptions(plan: Plan, model: FakeModel, run: Run, *, is_searchable: bool) -> list[str]:
    job, half = model.job, model.job.mixed_precision
    absent = ", ".join(name for name in plan.inputs if name not in job.inputs(plan))
    sentences = {
        "No loss is counted: cross-entropy holds about two more copies of the logits, in float32.": (
            job.loss == "none" and "logits" in plan.outputs
        ),
        f"These optional inputs are not given: {absent}.": absent,
        "FSDP2 wraps each copy of the outermost repeats, and the model.": job.dp > 1,
        f"FSDP2 gathers parameters in {half}, and reduces gradients in {plan.dtype}.": half and job.dp > 1,
        f"The forward pass runs under autocast to {half}.": half and job.dp == 1,
        f"The pipeline runs {job.microbatches} microbatches by 1F1B, with the layers dealt out evenly.": job.pp > 1,
        "Tokens are spread evenly over the ranks' experts. A rank that gets more needs more.": (
            job.tp > 1 and plan.root.totals.has_experts
        ),
        "An LSTM runs as torch's own loop. The kernels of oneDNN and cuDNN save up to several times as much.": (
            has_lstm(model.module)
        ),
        "No largest batch is given, since the model's constraints cannot be searched.": not is_searchable,
        **dict.fromkeys(sorted(run.caveats), True),
        "The kernels are the CPU's. The allocator's slack and kernels' workspaces are not counted.": True,
    }
    return [sentence for sentence, holds in sentences.items() if holds]
