"""The `huggingface` format: the folder that transformers' `save_pretrained` would write."""

from collections.abc import Sequence

from modelkiln_service.backends.job import BuildJob, BuildOutput
from modelkiln_service.backends.sharded_safetensors import write_json, write_shards
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError
from modelkiln_service.plan.model import Plan
from modelkiln_service.spec.model import Value
from modelkiln_service.weights.saving import saved_tensors

_OF_THE_SOURCE = ("quantization_config", "auto_map", "custom_pipelines", "transformers_weights")
"""Fields about the files of the folder that the config came from."""


def build(job: BuildJob, output: BuildOutput) -> Sequence[Diagnostic]:
    config = _config(job.plan)
    warnings = write_shards(job, output, saved_tensors(job.plan.key_rules, job.plan.tensors), {})
    write_json(output, "config.json", config)
    return warnings


def _config(plan: Plan) -> dict[str, Value]:
    if plan.huggingface_config is None or plan.edits:
        reason = "its spec is not a config.json"
        if plan.huggingface_config is not None:
            reason = f"a config.json cannot say what the override {plan.edits[0]} does"
        message, hint = f"huggingface cannot hold this model: {reason}", "sharded_safetensors needs no config"
        raise DiagnosticError(Diagnostic(Code.FORMAT_UNSUPPORTED, message, hint=hint))
    config = {key: value for key, value in plan.huggingface_config.items() if key not in _OF_THE_SOURCE}
    # transformers 4 wrote torch_dtype, and before 4.56 reads only that.
    return config | dict.fromkeys({"dtype"} | ({"torch_dtype"} & config.keys()), plan.dtype.value)
