"""The entry point: analyses a model's params, overrides, inputs and graph, then runs the whole-model checks."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from modelkiln.collector import collector_paused
from modelkiln_service.analysis.checks.gradients import warn_of_missing_derivatives
from modelkiln_service.analysis.checks.ignored_inits import warn_of_ignored_inits
from modelkiln_service.analysis.checks.trainable import check_trainable
from modelkiln_service.analysis.checks.unmatched_rules import report_unmatched_rules
from modelkiln_service.analysis.context import AlreadyReported, AnalysisContext, PathRule, TypedRef
from modelkiln_service.analysis.graph.weight_sharing import Sharing, resolve_sharing
from modelkiln_service.analysis.graphs import BlockAnalyser, meet_input_contracts
from modelkiln_service.analysis.requirements import settle_requirements
from modelkiln_service.analysis.resolve import contracts, definitions, roles
from modelkiln_service.analysis.resolve.definitions import Namespace, model_namespace
from modelkiln_service.analysis.resolve.params import bind_params
from modelkiln_service.analysis.resolve.path_rules import PathRules, start
from modelkiln_service.analysis.resolve.scope import Scope
from modelkiln_service.diagnostics import Code, Diagnostic, DiagnosticError, Problem, suggest
from modelkiln_service.limits import Limits
from modelkiln_service.plan.model import Graph, Layer, Plan, Ref, Totals, join
from modelkiln_service.registry import ROLES, Registry
from modelkiln_service.shapes import Constraints, DType
from modelkiln_service.shapes.conditions import Tree
from modelkiln_service.shapes.domains import LARGEST
from modelkiln_service.shapes.sizes import symbols_in
from modelkiln_service.spec.key_rules import KeyRule, read_resolved_rules
from modelkiln_service.spec.model import ModelSpec, WrittenRule

_MODEL_SETTINGS = ("init", "trainable", "tensor_parallel")


@dataclass(frozen=True, slots=True)
class Options:
    dtype: DType = DType.FLOAT32
    sizes: Mapping[str, int] = field(default_factory=dict)
    check_inputs: bool = False
    tensor_parallel: int = 1
    """The degree. Above 1, the model must have a plan that is right on shards, and whose counts it divides."""


@dataclass(frozen=True, slots=True)
class Analysis:
    diagnostics: tuple[Diagnostic, ...]
    plan: Plan
    """If the spec is invalid, as much as could be analysed: it can be drawn, and not built."""

    @property
    def valid(self) -> bool:
        return not any(diagnostic.is_error for diagnostic in self.diagnostics)


def analyse(
    spec: ModelSpec, registry: Registry, limits: Limits, options: Options | None = None, *, max_steps: int | None = None
) -> Analysis:
    """Raises `TooCostly` after `max_steps` nodes, and `NeedsTorch` for a plugin that only a worker can probe."""
    options = options or Options()
    context = AnalysisContext(registry, limits, options.dtype, max_steps, spec.weights_only)
    root, sharing = Graph(spec.name, {}, {}, (), {}, {}, Totals(), failed=True), Sharing()
    written_rules: tuple[WrittenRule, ...] = ()
    key_rules: tuple[KeyRule, ...] = ()
    requirements: tuple[Tree, ...] = ()
    try:
        with collector_paused():
            model = model_namespace(context, spec)
            root = _build(context, spec, model)
            requirements = settle_requirements(context, root)
            sharing = resolve_sharing(context, root) if root.totals.has_sharing else sharing
        if (weight_bytes := root.totals.weight_bytes - sharing.saved_bytes) > limits.max_model_bytes:
            message = f"has {weight_bytes:,} bytes of weights, more than {limits.max_model_bytes:,}"
            raise context.past_limit(spec.origin, "", message, "max_model_bytes")
        written_rules = tuple(_resolved_rules(context, spec, model.globals))
        key_rules = read_resolved_rules(written_rules)
    except DiagnosticError as error:
        context.diagnostics += error.diagnostics
    except Problem as problem:
        context.report_problem(spec.origin, problem, "the model")
    if twofold := {rule.key for rule in context.weight_overrides & context.param_overrides}:
        # A pattern that finds a param of its name, as `*.init` does in a PReLU, means that param wherever it reaches.
        overrides = [
            each.model_copy(update={"key": ".params.".join(each.key.rsplit(".", 1))}) if each.key in twofold else each
            for each in spec.overrides
        ]
        return analyse(
            spec.model_copy(update={"overrides": tuple(overrides)}), registry, limits, options, max_steps=max_steps
        )
    if not any(diagnostic.is_error for diagnostic in context.diagnostics):
        report_unmatched_rules(context, spec)
    sizes = _with_sizes(context, spec, options.sizes)
    plan = Plan(
        name=spec.name,
        root=root,
        dtype=options.dtype,
        constraints=context.constraints,
        inputs={name: each.map_sizes(sizes.simplify) for name, each in root.inputs.items()},
        outputs={name: each.map_sizes(sizes.simplify) for name, each in root.outputs.items()},
        parameter_count=root.totals.parameters - sharing.saved_parameters,
        weight_bytes=root.totals.weight_bytes - sharing.saved_bytes,
        shared=sharing.shared,
        aliases=sharing.aliases,
        requirements=requirements,
        later_calls=sharing.later_calls,
        check_inputs=options.check_inputs,
        sizes=sizes,
        key_rules=key_rules,
        written_rules=written_rules,
        huggingface_config=spec.huggingface_config,
        edits=_edits(context, spec),
        weights_only=spec.weights_only,
        has_tensor_parallel=context.has_tensor_parallel,
    )
    if not root.failed and not any(diagnostic.is_error for diagnostic in context.diagnostics):
        if sizes.definitions:
            _warn_of_training_obstacles(context, plan)
        if root.totals.has_gaps:
            warn_of_missing_derivatives(context, plan)
        if (sharing.aliases or sharing.later_calls) and context.rules:
            warn_of_ignored_inits(context, plan)
        if context.trainable_rules:
            check_trainable(context, plan)
        if options.tensor_parallel > 1 or context.has_plan_to_search:
            from modelkiln_service.analysis.tensor_parallel import check_plan  # Most validations have no use for it.

            context.diagnostics += check_plan(plan, options.tensor_parallel, spec)
    return Analysis(tuple(sorted(context.diagnostics, key=lambda each: (each.file, each.line))), plan)


def _build(context: AnalysisContext, spec: ModelSpec, model: Namespace) -> Graph:
    scope, blocks = model.globals, BlockAnalyser(context)
    declared = {param.name: param.origin for param in spec.params}
    given = {override.key: override for override in spec.overrides if override.key in declared}
    values = {name: override.value for name, override in given.items()}
    for problem in bind_params(spec.params, values, scope, partial(definitions.find, context, model)):
        origin = given[problem.param].origin if problem.param in given else declared[problem.param]
        context.report_problem(origin, problem, "the model")
    for namespace in () if spec.weights_only else (model, *model.libraries):
        _check_roles(blocks, namespace)
    path_rules, own_overrides = _path_overrides(context, spec)
    inputs = dict(_inputs(context, spec, scope))
    shapes = [each.type.shape for each in inputs.values() if each.type and not each.type.optional]
    required = symbols_in(size for shape in shapes for size in shape)
    context.constraints.optional = frozenset(context.constraints.domains) - required
    meet_input_contracts(context, spec, inputs, scope)
    return replace(blocks.build_graph(model, scope, inputs, path_rules, "", own_overrides), is_root=True)


def _resolved_rules(context: AnalysisContext, spec: ModelSpec, scope: Scope) -> Iterator[WrittenRule]:
    """Those whose `when` holds. The rest of a rule may be meaningless without it."""
    for data, origin in spec.key_rules:
        try:
            if not isinstance(data, dict) or scope.resolve(data.get("when")) is not False:
                yield WrittenRule(scope.resolve_fixed(data, "a value"), origin)
        except Problem as problem:
            context.report_problem(origin, problem, "the key rule")
        except AlreadyReported:
            pass


def _edits(context: AnalysisContext, spec: ModelSpec) -> tuple[str, ...]:
    """First values, frozen parameters and plans are no part of a config."""
    harmless = {*_MODEL_SETTINGS, *(rule.key for rule in context.weight_overrides if rule.target != "tie")}
    return tuple(override.key for override in spec.overrides if override.key not in harmless)


def _path_overrides(context: AnalysisContext, spec: ModelSpec) -> tuple[PathRules, list[PathRule]]:
    """Those for nodes, and those that set the model's own `init`, `trainable` or `tensor_parallel`."""
    names = dict.fromkeys(param.name for param in spec.params)
    rules = []
    for override in spec.overrides:
        if override.key in names:
            continue
        if "." in override.key or override.key in _MODEL_SETTINGS:
            rules.append(PathRule("override", override.key, override.origin, override.value, repr(override.value)))
        else:
            hint = suggest(override.key, names) if context.can_search(len(names)) else ""
            hint = hint or "to set a node's param, write node.param"
            message = f"the override {override.key} matches no param of the model"
            context.report(override.origin, Code.UNMATCHED_OVERRIDE, message, hint=hint)
    context.rules.update(dict.fromkeys(rules, False))
    return start(context, (rule for rule in rules if "." in rule.key)), [rule for rule in rules if "." not in rule.key]


def _inputs(context: AnalysisContext, spec: ModelSpec, scope: Scope) -> Iterator[tuple[str, TypedRef]]:
    example = "write, for example, inputs: {x: {shape: [B, 8]}}"
    if not spec.inputs and not spec.weights_only:
        context.report(spec.origin, Code.MISSING_KEY, "the model has no inputs", hint=example)
        yield "x", TypedRef(Ref("x"), None, "x", known=False)
    for each in spec.inputs:
        tensor = None
        try:
            if not contracts.has_fixed_rank(each, scope):
                raise Problem(Code.INVALID_VALUE, "needs a shape with a fixed number of axes", example)
            tensor = contracts.most_general(each, each.name, scope, context.dtype)._replace(optional=each.optional)
            tensor = tensor.pinned_unless(each.dtype in (None, "floating"), context.dtype)
        except Problem as problem:
            context.report_problem(each.origin, problem, f"the input {each.name}")
        except AlreadyReported:
            pass
        yield each.name, TypedRef(Ref(each.name), tensor, each.name, known=tensor is not None)


def _check_roles(blocks: BlockAnalyser, outer: Namespace) -> None:
    """Tries each of the request's blocks that has a role, whether or not the model uses it."""
    for namespace in outer.children.values():
        block = namespace.block
        _check_roles(blocks, namespace)
        if block.role is None:
            continue
        problems = list(roles.declaration_problems(block))
        if not problems:
            with blocks.trial() as trial:
                role, graph = ROLES[block.role], None
                params, tensors = roles.sample_use(trial.context, role)
                inputs = {name: TypedRef(Ref(name), tensor, name) for name, tensor in tensors.items()}
                # The sample may not suit the block's own params, and then says nothing.
                with suppress(Problem, AlreadyReported):
                    graph = trial.use_block(namespace, params, inputs, (), block.name)
                try:
                    if graph and graph.outputs and not graph.failed:
                        roles.check_result(trial.context, role, params, tensors["x"], graph.outputs)
                except Problem as problem:
                    problems.append(problem)
        namespace.is_refused = bool(problems)
        for each in problems:
            about = f"the block {block.name}"
            blocks.context.report_problem(block.origin, each, about, expected=each.expected, actual=each.actual)


def _warn_of_training_obstacles(context: AnalysisContext, plan: Plan) -> None:
    """Some sizes that a model allows, for evaluation, are known only now not to suit training."""
    pending, seen = [("", step) for step in reversed(plan.root.steps)], set()
    while pending:
        parent, step = pending.pop()
        if step.operation in seen:
            continue
        seen.add(step.operation)
        path, layer = join(parent, step.id), step.operation
        pending += [(path, inner) for inner in reversed(step.contents)]
        if isinstance(layer, Layer) and (reason := layer.component.training_obstacle(layer.inputs, plan.sizes)):
            hint = "use larger sizes, or only evaluate"
            context.report_at(step.node.origin, path, Code.SUSPICIOUS_SHAPE, reason, hint, layer.component.type_name())


def _with_sizes(context: AnalysisContext, spec: ModelSpec, sizes: Mapping[str, int]) -> Constraints:
    sized, origin = context.constraints.copy(), spec.config_origin or spec.origin.at("inputs")
    mentions: dict[str, list[str]] | None = None
    for name, value in sorted(sizes.items()):
        if name not in sized.domains:
            message = f"a size is given for {name:.80}, which is no symbol of the model"
            hint = suggest(name, sized.domains) if context.can_search(len(sized.domains)) else ""
            context.report(origin, Code.UNKNOWN_NAME, message, hint=hint)
        elif not sized.fix(name, value):
            if mentions is None:
                mentions = _by_word(context.constraints.describe())
            needs = f"{name} >= 1" if value < 1 else " and ".join(mentions.get(name, ())) or f"{name} <= {LARGEST}"
            message = f"{name} cannot be {value}: the model needs {needs}"
            context.report(origin, Code.CONSTRAINT_BROKEN, message, expected=needs, actual=str(value))
    return sized


def _by_word(texts: list[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for text in texts:
        for word in set(re.findall(r"\w+", text)):
            found.setdefault(word, []).append(text)
    return found
