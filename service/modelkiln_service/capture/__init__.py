"""The reader of captures: from the trace of a torch module, as the client records it, to a Spec."""

from modelkiln_service.diagnostics import Origin
from modelkiln_service.registry import Registry
from modelkiln_service.spec.fields import Fields, Mapping
from modelkiln_service.spec.model import ModelSpec


def read_capture(data: Mapping, origin: Origin, fields: Fields, registry: Registry | None = None) -> ModelSpec:
    """`registry` has the plugins that the capture may name."""
    from modelkiln_service.capture.reader import captured_spec  # Most servers never need its tables.

    return captured_spec(data, origin, fields, registry)
