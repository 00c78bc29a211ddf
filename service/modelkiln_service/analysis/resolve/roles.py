"""Role checks: a layer must meet its role's contract where it is defined, and wherever it is used."""

from collections.abc import Iterator

from modelkiln_service.analysis.context import AlreadyReported, AnalysisContext, Inputs, Params, TypedRef
from modelkiln_service.analysis.resolve.contracts import inputs_of
from modelkiln_service.catalog.component import InferContext
from modelkiln_service.diagnostics import Code, Problem, suggest
from modelkiln_service.plan.model import Outputs
from modelkiln_service.registry import ROLES, Role
from modelkiln_service.shapes import DType, Shape, TensorType, format_shape
from modelkiln_service.spec.model import Block, Value

# Unlike each other, so that a layer which confuses two of them is caught.
_SAMPLE_PARAMS: Params = {
    "in_dim": 48,
    "dim": 48,
    "d_model": 48,
    "out_dim": 96,
    "hidden_dim": 144,
    "n_heads": 4,
    "n_kv_heads": 4,
    "max_seq_len": 64,
    "dropout": 0.0,
}


def declaration_problems(block: Block) -> Iterator[Problem]:
    role = ROLES.get(block.role or "")
    if role is None:
        yield Problem(Code.ROLE_MISMATCH, f"has the unknown role {block.role}", suggest(block.role or "", ROLES))
        return
    declared = {param.name for param in block.params}
    if missing := [name for name in role.params if name not in declared]:
        hint = f"a {role.name} layer declares {', '.join(role.params)}"
        yield Problem(Code.ROLE_MISMATCH, f"has the role {role.name}, and lacks the param {', '.join(missing)}", hint)
    inputs = inputs_of(block)
    required = [port.name for port in role.inputs if not port.optional]
    if [each.name for each in inputs if not each.optional] != required or inputs[0].name != required[0]:
        actual = ", ".join(each.name for each in inputs)
        expected = ", ".join(f"{'optional ' * port.optional}{port.name}" for port in role.inputs)
        message = f"has the role {role.name}, whose inputs are {expected}, and takes {actual}"
        yield Problem(Code.ROLE_MISMATCH, message, expected=expected, actual=actual)


def sample_use(context: AnalysisContext, role: Role) -> tuple[dict[str, Value], dict[str, TensorType]]:
    """Params and inputs that any layer of the role should take."""
    rows = context.constraints.fresh("N", role.name)
    inputs = {"x": TensorType((rows, 48), context.dtype)}
    if "max_seq_len" in role.params:
        inputs["x"] = TensorType((rows, 16, 48), context.dtype)
    if any(port.name == "edge_index" for port in role.inputs):
        inputs["edge_index"] = TensorType((2, context.constraints.fresh("E", role)), DType.INT64)
    return {name: _SAMPLE_PARAMS[name] for name in role.params}, inputs


def contract_params(
    context: AnalysisContext, role: Role, params: Params, chosen: Params, x: TypedRef | None
) -> dict[str, Value]:
    """The node's params, then those of the slot's value, with the input's width checked or filled in."""
    for name in (role.input_width, role.output_width):
        if name in chosen:
            message = f"is given {name} by a slot's value, and that size belongs to the model"
            raise Problem(Code.ROLE_MISMATCH, message, f"remove {name} from the slot's value")
    merged = {**params, **chosen}
    if role.input_width and x:
        if not x.known:
            raise AlreadyReported
        given = merged.get(role.input_width)
        if x.type and x.type.shape and (given is None or type(given) is int):
            checker = InferContext(context.constraints, context.dtype, producers={"x": x.producer})
            merged[role.input_width] = checker.size_param(role.input_width, given, x.type.shape[-1], "features", "x")
    return merged


def fit_block(role: Role, block: Block, params: Params, inputs: Inputs) -> dict[str, Value]:
    """The params, with those that a slot's node may leave out and the block has no default for."""
    declared = {each.name for each in inputs_of(block)}
    for port in (port.name for port in role.inputs if port.name in inputs and port.name not in declared):
        hint = f"declare it in {block.name}'s inputs, as `{port}: {{optional: true}}`, or do not wire it"
        raise Problem(Code.ROLE_MISMATCH, f"is given {port}, which it does not take", hint)
    usual = {"n_kv_heads": params.get("n_heads"), "dropout": 0.0}
    required = [p.name for p in block.params if p.name in role.params and p.default is None and not p.optional]
    return {**params, **{name: usual[name] for name in required if params.get(name) is None and name in usual}}


def check_result(context: AnalysisContext, role: Role, params: Params, x: TensorType, outputs: Outputs) -> None:
    result = next(iter(outputs.values()))
    if x.dtype.is_floating and not result.dtype.is_floating:
        message = f"turns {x.dtype} into {result.dtype}, and its role, {role.name}, demands a floating-point result"
        raise Problem(Code.ROLE_MISMATCH, message, "end with type_as(..., x)", expected=x.dtype, actual=result.dtype)
    expected: Shape = x.shape
    if role.output_width:
        width = params.get(role.output_width)
        expected = x.shape[:-1] + ((int(width),) if isinstance(width, int | float) else result.shape[-1:])
    if len(expected) != result.rank or not all(map(context.constraints.equal, expected, result.shape)):
        wanted, actual = format_shape(expected), format_shape(result.shape)
        message = f"turns {format_shape(x.shape)} into {actual}, and its role, {role.name}, demands {wanted}"
        hint = f"make its last axis {role.output_width}" if role.output_width else "keep the shape of x"
        raise Problem(Code.ROLE_MISMATCH, message, hint, expected=wanted, actual=actual)
