"""Blocks, repeats, sharing and initialisers, judged by running the module against the same steps done by hand."""

import io

import pytest
import torch
from torch import nn

from modelkiln import torch_compat
from modelkiln_service.catalog.initialisers import Constant, Normal, Uniform
from modelkiln_service.plan.digest import plan_digest
from modelkiln_service.plan.flatten import flatten
from modelkiln_service.plan.outline import outline
from tests.support import EXAMPLES, analysed, module_of, planned

HEAD = "modelkiln: 1\ninputs: {x: {shape: [B, 4]}}\n"
LINEAR = "type: Linear, params: {out_features: 4}"
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def checked(text, *inputs, **options):
    """The module, once its plan, its scripted twin and its flat form have all agreed with it."""
    plan = planned(text if "modelkiln:" in text else HEAD + text, **options)
    module, inputs = module_of(plan).eval(), inputs or (X,)
    keys = {key: tensor.weight.shape for tensor in plan.tensors for key in (tensor.name, *tensor.aliases)}
    assert keys == {key: value.shape for key, value in module.state_dict().items()}
    assert plan.parameter_count == sum(parameter.numel() for parameter in module.parameters())
    assert plan.parameter_count == sum(row.parameter_count for row in outline(plan) if not row.parent)
    saved = io.BytesIO()
    torch_compat.save(torch_compat.script(module), saved)
    torch.testing.assert_close(torch_compat.load(io.BytesIO(saved.getvalue()))(*inputs), module(*inputs))
    flat_plan = planned(flatten(plan))
    assert plan_digest(flat_plan) == plan_digest(plan)
    flat = module_of(flat_plan).eval()
    flat.load_state_dict(module.state_dict())
    torch.testing.assert_close(flat(*inputs), module(*inputs))
    return module


def test_nodes_may_come_in_any_order_where_inputs_are_named():
    model = checked(f"nodes: [{{id: b, type: ReLU, inputs: a}}, {{id: a, inputs: x, {LINEAR}}}]\noutputs: {{y: b}}")
    assert torch.equal(model(X), model.a(X).relu())


def test_a_repeat_is_a_chain_and_index_counts_its_copies():
    model = checked("nodes: [{id: fc, type: Linear, repeat: 3, params: {out_features: $(index + 5)}}]")
    assert [tuple(layer.weight.shape) for layer in model.fc] == [(5, 4), (6, 5), (7, 6)]
    assert torch.equal(model(X), nn.Sequential(*model.fc)(X))


def test_a_repeat_carries_outputs_named_like_inputs_and_gives_other_inputs_to_every_copy():
    model = checked("""
blocks:
  Cell:
    inputs: {x: {}, total: {}, step: {}}
    nodes: [{id: a, expr: x + step}, {id: b, expr: total + x}]
    outputs: {y: a, total: b}
nodes:
  - {id: cells, type: Cell, repeat: 3, inputs: [x, x, x]}
outputs: {y: cells, total: cells.total}
""")
    torch.testing.assert_close(model(X), (4 * X, 7 * X))


@pytest.mark.parametrize("joined", ["expr: 'cat(e[:], 1)'", "type: Concat, inputs: ['e[:]']"])
def test_unchained_copies_all_get_the_input(joined):
    model = checked(f"nodes: [{{id: e, repeat: 3, chain: false, {LINEAR}}}, {{{joined}}}]")
    assert torch.equal(model(X), torch.cat([expert(X) for expert in model.e], 1))


def test_one_copy_can_be_read():
    model = checked(f"nodes: [{{id: e, repeat: 3, {LINEAR}}}, {{type: Add, inputs: [e.0, e]}}]")
    assert torch.equal(model(X), model.e[0](X) + nn.Sequential(*model.e)(X))


def test_a_formula_can_be_repeated():
    torch.testing.assert_close(checked("nodes: [{expr: x * 2 + index, repeat: 3}]")(X), (X * 2 * 2 + 1) * 2 + 2)


@pytest.mark.parametrize("skip", ["when: false", "repeat: 0", "when: false, repeat: 2"])
def test_a_skipped_node_hands_its_input_on_and_its_params_are_not_evaluated(skip):
    model = checked(f"nodes: [{{type: Linear, params: {{out_features: $nothing}}, {skip}}}, {{type: Tanh}}]")
    assert torch.equal(model(X), X.tanh())


def test_a_skipped_copy_keeps_the_numbers_of_the_others():
    model = checked(f"nodes: [{{id: fc, repeat: 3, when: $(index != 1), {LINEAR}}}]")
    assert [key for key in model.state_dict() if "weight" in key] == ["fc.0.weight", "fc.2.weight"]


def test_copies_may_differ_in_type():
    model = checked("""nodes: [{repeat: 2, type: "$('Tanh' if index else 'ReLU')"}]""")
    assert torch.equal(model(X), X.relu().tanh())


def test_a_block_may_contain_itself_where_when_ends_it():
    model = checked("""
blocks:
  Nest:
    params: {depth: {type: int}}
    nodes:
      - {id: inner, type: Nest, when: $(depth > 1), params: {depth: $(depth - 1)}}
      - expr: inner + 1
nodes: [{type: Nest, params: {depth: 5}}]
""")
    torch.testing.assert_close(model(X), X + 5)


def test_an_optional_input_is_none_when_unwired_or_not_passed():
    model = checked("""
modelkiln: 1
inputs: {x: {shape: [B, 4]}, gate: {shape: [B, 4], optional: true}}
blocks:
  Gate:
    inputs: {x: {}, gate: {optional: true}}
    nodes: [{expr: x + 1 if gate is None else x * gate}]
nodes:
  - {type: Gate, inputs: x}
  - {type: Gate, inputs: [Gate_0, gate], repeat: 2}
""")
    torch.testing.assert_close((model(X), model(X, X)), (X + 3, (X + 1) * X * X))


def test_size_names_are_params_where_fixed_and_run_time_values_where_not():
    model = checked("""
blocks:
  Wide:
    inputs: {x: {shape: [N, D]}}
    nodes:
      - {id: fc, type: Linear, params: {out_features: $(2 * D)}, expect: [_, K]}
      - expr: reshape(fc, [N, 2, K // 2])
nodes: [{id: wide, type: Wide}]
""")
    assert model(torch.ones(7, 4)).shape == (7, 2, 4)


def test_shared_nodes_and_copies_are_one_module():
    model = checked(f"""
blocks: {{Unit: {{nodes: [{{id: fc, share: one, {LINEAR}}}, {{id: norm, type: BatchNorm1d}}]}}}}
nodes:
  - {{id: a, type: Unit}}
  - {{id: b, type: Unit, repeat: 2, share: two}}
""")
    assert model.a.fc is model.b[0].fc
    assert model.b[0] is model.b[1]
    assert model.a.norm is not model.b[0].norm


def test_a_block_can_be_shared_where_its_uses_differ_in_an_optional_input_or_a_size():
    model = checked("""
blocks:
  Step:
    inputs: {x: {}, state: {optional: true}}
    nodes: [{id: cell, type: GRUCell, inputs: [x, state], params: {hidden_size: 4}}]
    outputs: {y: cell, state: cell}
  Mean:
    inputs: {x: {shape: [B, T, D]}}
    nodes: [{id: norm, type: LayerNorm}, {expr: "sum(norm, 1) / T"}]
nodes:
  - {id: steps, type: Step, repeat: 3, share: step}
  - {id: two, expr: "stack([x, steps], 1)"}
  - {id: a, type: Mean, share: mean}
  - {id: three, expr: "stack([x, a, a], 1)"}
  - {id: b, type: Mean, share: mean}
""")
    assert model.steps[0].cell is model.steps[1].cell is model.steps[2].cell
    assert model.a.norm is model.b.norm


def test_a_local_share_stays_within_one_instance():
    model = checked(f"""
blocks: {{Twice: {{nodes: [{{id: a, share: ./s, {LINEAR}}}, {{id: b, share: ./s, {LINEAR}}}]}}}}
nodes: [{{id: t, type: Twice, repeat: 2}}]
""")
    assert model.t[0].a is model.t[0].b is not model.t[1].a


def test_ties_chain_and_the_last_target_owns_the_tensor():
    text = f"""nodes:
  - {{id: a, {LINEAR}, tie: {{weight: b.1.weight}}}}
  - {{id: b, {LINEAR}, repeat: 2, tie: {{weight: c.weight}}}}
  - {{id: c, {LINEAR}}}
"""
    model = checked(text)
    assert model.a.weight is model.b[0].weight is model.b[1].weight is model.c.weight
    assert [t.name for t in planned(HEAD + text).tensors if t.aliases] == ["c.weight"]


def test_parameters_and_buffers_are_keyed_by_their_ids_and_are_never_the_node_before():
    model = checked("""nodes:
  - {id: scale, type: Parameter, params: {shape: [4]}, init: ones}
  - {id: shift, type: Buffer, params: {shape: [4]}, init: {name: constant, value: 2}}
  - {id: t, type: Tanh}
  - expr: t * scale + shift
""")
    assert (list(dict(model.named_parameters())), list(dict(model.named_buffers()))) == (["scale"], ["shift"])
    assert torch.equal(model(X), X.tanh() + 2)


def test_a_parameter_can_be_repeated():
    model = checked("""nodes:
  - {id: p, type: Parameter, params: {shape: [4]}, repeat: 2, init: {name: constant, value: $(index + 1)}}
  - expr: x + sum(stack(p[:]), 0)
""")
    torch.testing.assert_close(model(X), X + 3)


def test_sharing_what_has_no_weights_changes_nothing():
    torch.testing.assert_close(checked("nodes: [{expr: x + 1, share: s, repeat: 2}]")(X), X + 2)


def test_a_formula_can_list_the_pieces_of_a_split():
    model = checked("nodes: [{id: s, type: Split, params: {split_size_or_sections: 2, dim: 1}}, {expr: 'cat(s[:])'}]")
    assert torch.equal(model(X), torch.cat(X.split(2, 1)))


def test_a_slash_in_an_id_nests():
    model = checked(f"nodes: [{{id: stem/0/fc, {LINEAR}}}, {{id: stem/out, {LINEAR}}}]")
    assert list(model.state_dict())[::2] == ["stem.0.fc.weight", "stem.out.weight"]


def test_exact_inits_beat_patterns_and_the_nearest_pattern_wins():
    text = f"""
init: {{"*.weight": {{name: normal, std: 0.5}}, "@Linear.bias": zeros, unit.b.bias: ones}}
blocks:
  Unit:
    init: {{"*.bias": {{name: uniform, a: 2, b: 3}}}}
    nodes: [{{id: a, {LINEAR}, init: {{weight: xavier_normal}}}}, {{id: b, {LINEAR}}}]
nodes: [{{id: unit, type: Unit}}, {{id: fc, repeat: 2, {LINEAR}}}]
"""
    found = {tensor.name: tensor.weight.initialiser for tensor in planned(HEAD + text).tensors}
    assert found["unit.a.weight"] == found["unit.b.weight"] == found["fc.1.weight"] == Normal(0, 0.5)
    assert (found["unit.a.bias"], found["unit.b.bias"], found["fc.1.bias"]) == (Uniform(2, 3), Constant(1), Constant(0))
    model = checked(text)
    assert (model.unit.b.bias.tolist(), model.fc[1].bias.tolist()) == ([1] * 4, [0] * 4)


@pytest.mark.parametrize(
    "scheme",
    [
        {"name": "xavier_uniform", "gain": 2},
        {"name": "xavier_normal"},
        {"name": "kaiming_uniform", "a": 0.3},
        {"name": "kaiming_normal", "mode": "fan_out", "nonlinearity": "tanh"},
    ],
)
def test_a_scheme_has_the_spread_that_torch_gives_it(scheme):
    node = {"id": "c", "type": "Conv1d", "params": {"out_channels": 300, "kernel_size": 3}, "init": {"weight": scheme}}
    plan = planned({"modelkiln": 1, "inputs": {"x": {"shape": [1, 100, 9]}}, "nodes": [node]})
    ours = plan.tensors[0].weight.initialiser
    spread = ours.std if isinstance(ours, Normal) else ours.high / 3**0.5
    torch.manual_seed(0)
    assert module_of(plan).c.weight.std().item() == pytest.approx(spread, rel=0.02)


NESTED = f"""{HEAD}
params: {{width: 4}}
blocks:
  Unit: {{nodes: [{{id: fc, type: Linear, params: {{out_features: $width}}}}, {{id: act, type: LeakyReLU, params: {{negative_slope: 0.5}}}}]}}
  Wrapped: {{params: {{out_features: 1}}, nodes: [{{id: base, type: Linear, params: {{out_features: $out_features}}}}]}}
nodes: [{{id: units, type: Unit, repeat: 2}}, {{id: head, {LINEAR}}}]
"""  # noqa: E501


@pytest.mark.parametrize(
    ("overrides", "holds"),
    [
        ({"width": 6.0}, lambda m: m.head.in_features == 6),
        ({"head.out_features": 9}, lambda m: m.head.out_features == 9),
        ({"units.1.fc.params.bias": False}, lambda m: [u.fc.bias is None for u in m.units] == [False, True]),
        ({"units.*.act.type": "GELU"}, lambda m: all(type(u.act) is nn.GELU for u in m.units)),
        ({"*.bias": False}, lambda m: len(list(m.parameters())) == 3),
        ({"@Unit.act.negative_slope": 0.2}, lambda m: m.units[1].act.negative_slope == 0.2),
        ({"@Linear.type": "Wrapped"}, lambda m: type(m.head.base) is type(m.units[0].fc.base) is nn.Linear),
        ({"units.repeat": 3}, lambda m: len(m.units) == 3),
        ({"head.when": False}, lambda m: not hasattr(m, "head")),
    ],
)
def test_overrides(overrides, holds):
    assert holds(checked(NESTED, overrides=overrides))


@pytest.mark.parametrize("key", ["widht", "units.2.fc.bias", "*.nothing", "@Conv2d.bias"])
def test_an_override_that_matches_nothing_is_an_error(key):
    assert [each.code for each in analysed(NESTED, overrides={key: 1}).diagnostics] == ["unmatched-override"]


def test_equal_blocks_are_analysed_once():
    layers = planned(EXAMPLES / "llama.yaml", overrides={"depth": 120}).root.steps[0].contents[1].contents
    assert (len(layers), len({layer.operation for layer in layers})) == (120, 1)


def test_the_digest_ignores_names_for_people_and_nothing_else():
    digest = plan_digest(planned(NESTED))
    assert plan_digest(planned(NESTED.replace("Unit", "Other").replace("id: act", "id: a") + "name: other")) == digest
    changed = [NESTED.replace("0.5", "0.4"), NESTED.replace("id: head", "id: top"), NESTED.replace("[B, 4]", "[2, 4]")]
    assert len({digest, *(plan_digest(planned(text)) for text in changed)}) == 4


def test_sizes_are_checked_against_the_constraints_and_answered_in_integers():
    text = "modelkiln: 1\ninputs: {x: {shape: [B, T]}}\nnodes: [{expr: 'reshape(x, [B, 4, -1])'}]"
    plan = planned(text, sizes={"B": 2, "T": 12})
    assert (plan.outputs["output"].shape, plan.constraints.describe()) == ((2, 4, 3), ["T % 4 == 0"])
    assert [each.message for each in analysed(text, sizes={"T": 10}).diagnostics] == [
        "T cannot be 10: the model needs T % 4 == 0"
    ]


def test_a_formula_may_give_several_results():
    model = checked("""
nodes:
  - {id: halves, expr: "chunk(x, 2, -1)", outputs: [left, right]}
  - {id: whole, expr: "chunk(x, 1, -1)"}
  - {id: top, expr: "topk(whole[0], 2)"}
  - {id: mixed, expr: "halves.left * halves[-1] + halves.1 * top.values + top[1]"}
outputs: {mixed: mixed, top: top}
""")
    values, indices = X.topk(2)
    torch.testing.assert_close(model(X), (X[:, :2] * X[:, 2:] + X[:, 2:] * values + indices, values, indices))


@pytest.mark.parametrize("one_copy", ["0", "layers.1.skip"], ids=["as a loop", "unrolled"])
def test_any_output_of_every_copy_can_be_listed(one_copy):
    model = checked(f"""
blocks:
  Layer:
    nodes: [{{id: next, expr: 2 * x}}, {{id: skip, expr: x + 1}}]
    outputs: {{y: next, skip: skip}}
nodes:
  - {{id: layers, type: Layer, repeat: 3}}
  - {{id: joined, type: Concat, inputs: "layers[:].skip", params: {{dim: 1}}}}
  - expr: joined + cat(layers[:], 1) - cat(layers[:].skip, 1) + sum(x * 0 + {one_copy}, 1, keepdim=True)
""")
    extra = 0 if one_copy == "0" else (2 * X + 1).sum(1, keepdim=True)
    torch.testing.assert_close(model(X), torch.cat([2 * X, 4 * X, 8 * X], 1) + extra)


def test_no_copies_are_an_empty_list():
    model = checked("nodes: [{id: none, type: ReLU, repeat: 0}, {expr: 'cat([x] + none[:], 1)'}]")
    assert torch.equal(model(X), X)


def test_results_that_are_named_are_made_whether_or_not_they_are_read():
    text = """
modelkiln: 1
inputs: {x: {shape: [B, T, 4]}}
nodes:
  - {id: cut, type: Split, outputs: [a, b, c]}
  - {id: attend, type: MultiheadAttention, inputs: cut.b, params: {num_heads: 1, batch_first: true}, outputs: [y, w]}
outputs: {weights: attend.w}
"""
    assert planned(text).constraints.describe() == ["B >= 5"]
    assert checked(text, torch.ones(5, 3, 4))(torch.ones(7, 3, 4)).shape == (2, 3, 3)


def test_a_block_can_hand_on_an_optional_input_that_is_not_wired():
    model = checked("""
blocks:
  Masked:
    inputs: {x: {}, mask: {optional: true}}
    nodes: [{id: y, expr: 2 * x if mask is None else mask * x}]
    outputs: {y: y, mask: mask, before: x}
nodes:
  - {id: a, type: Masked, repeat: 2}
  - {id: b, type: Masked, inputs: [a, a.mask], outputs: [y, m, third]}
outputs: {y: b, before: b.third}
""")
    torch.testing.assert_close(model(X), (8 * X, 4 * X))


def test_what_flows_through_a_formula_is_never_a_parameter():
    model = checked("""
nodes:
  - {id: gain, type: Parameter, params: {shape: [4]}, init: {name: constant, value: 3}}
  - {id: skipped, expr: gain * x, when: false}
  - {id: twice, expr: gain * skipped, repeat: 2}
""")
    torch.testing.assert_close(model(X), 9 * X)


def test_a_size_that_expect_binds_is_known_to_nodes_written_before_it():
    model = checked("""
nodes:
  - {id: gain, type: Parameter, params: {shape: [$K]}, init: ones}
  - {id: rows, expr: "arange(N)[:, None] * gain"}
  - {id: doubled, expr: "repeat(x, 2, 3)", expect: [N, K]}
outputs: {y: rows}
""")
    assert torch.equal(model(X), torch.arange(6.0)[:, None].expand(6, 12))


def test_a_default_may_use_a_size_of_the_inputs():
    model = checked("""
blocks:
  Widen:
    params: {ratio: 2, hidden: $(ratio * D), out: $(hidden + 1)}
    inputs: {x: {shape: [..., D]}}
    nodes: [{id: fc, type: Linear, params: {out_features: $out}}]
nodes: [{id: a, type: Widen}, {id: b, type: Widen, params: {hidden: 2}}]
""")
    assert (model.a.fc.out_features, model.b.fc.out_features) == (9, 3)


def test_share_and_tie_may_depend_on_params():
    text = f"""
params: {{tied: true}}
nodes:
  - {{id: cycle, {LINEAR}, repeat: 4, share: $(index % 2 if tied else None)}}
  - {{id: last, {LINEAR}, tie: {{weight: '$("cycle.1.weight" if tied else None)'}}}}
"""
    model = checked(text)
    assert model.cycle[0] is model.cycle[2] is not model.cycle[1]
    assert model.last.weight is model.cycle[3].weight
    assert planned(HEAD + text, overrides={"tied": False}).parameter_count == 5 * 20


def test_uses_of_a_shared_block_may_differ_in_their_formulas():
    model = checked(f"""
blocks:
  Field:
    params: {{t: 0.0}}
    nodes: [{{expr: x + t}}, {{id: fc, {LINEAR}}}]
nodes: [{{id: steps, type: Field, repeat: 2, share: field, params: {{t: $(index / 2)}}}}]
""")
    (weight, bias) = model.parameters()
    torch.testing.assert_close(model(X), (X @ weight.T + bias + 0.5) @ weight.T + bias)


def test_a_formula_reads_a_layers_weight_through_a_tied_parameter():
    model = checked("""
nodes:
  - {id: encode, type: Linear, params: {out_features: 2}}
  - {id: w, type: Parameter, params: {shape: [2, 4]}, tie: {weight: encode.weight}}
  - expr: encode @ w
""")
    torch.testing.assert_close(model(X), model.encode(X) @ model.encode.weight)


def test_a_type_may_choose_among_slots():
    text = """
params: {even: {role: activation, default: identity}, odd: {role: activation, default: relu}}
nodes: [{id: act, type: $(odd if index % 2 else even), repeat: 2}]
"""
    assert analysed(HEAD + text).diagnostics == ()
    assert torch.equal(checked(text)(X), X.relu())


@pytest.mark.parametrize("port", ["h_0", "hx", "hidden"])
def test_a_cells_state_has_each_of_torchs_names(port):
    model = checked(
        f"nodes: [{{id: cell, type: GRUCell, params: {{hidden_size: 4}}, inputs: {{input: x, {port}: x}}}}]"
    )
    assert torch.equal(model(X), model.cell(X, X))


def test_a_cache_that_is_not_passed_has_length_zero():
    text = """
modelkiln: 1
inputs: {x: {shape: [T, 4]}, past: {shape: [P, 4], optional: true}}
nodes:
  - {id: table, type: Parameter, params: {shape: [9, 4]}, init: normal}
  - id: placed
    expr: x + table[(0 if past is None else P):][:T]
  - {id: all, expr: "placed if past is None else cat([past, placed])", expect: [S, 4]}
  - {id: y, expr: "scaled_dot_product_attention(placed, all, all, arange(S) <= arange(S - T, S)[:, None])"}
outputs: {y: y, cache: all}
"""
    assert str(planned(text).outputs["cache"]) == "float32[P + T, 4]"
    model = checked(text, X, X)
    first, cache = model(X[:2])
    rest, cache = model(X[2:], cache)
    torch.testing.assert_close((torch.cat([first, rest]), cache), model(X))


def test_sum_adds_up_a_list():
    model = checked("nodes: [{id: e, expr: x * index, repeat: 5, chain: false}, {expr: 'sum(e[:]) * pow(B, 2)'}]")
    torch.testing.assert_close(model(X), 90 * X)


TWO_STATES = """
blocks:
  Step:
    inputs: {h: {}, count: {}}
    nodes: [{id: a, expr: 2 * h}, {id: b, expr: count + 1}]
    outputs: {h: a, count: b}
outputs: {h: steps, count: steps.count}
nodes:
  - {id: zero, expr: "zeros(B, 1)"}
"""


@pytest.mark.parametrize("inputs", ["[x, zero]", "{count: zero, h: x}"])
@pytest.mark.parametrize(
    ("how", "runs"),
    [("when: false", 0), ("repeat: 0", 0), ("repeat: 4, when: $(index % 2)", 2), ("repeat: 5, when: $(index < 3)", 3)],
)
def test_what_is_skipped_hands_on_its_first_input_and_any_state(inputs, how, runs):
    model = checked(f"{TWO_STATES}  - {{id: steps, type: Step, inputs: {inputs}, {how}}}")
    torch.testing.assert_close(model(X), (2**runs * X, torch.full((3, 1), float(runs))))


def test_a_skipped_copy_takes_no_part_in_sharing():
    model = checked(f"""
nodes:
  - {{id: a, {LINEAR}, repeat: 3, when: $(index != 1), share: s}}
  - {{id: b, {LINEAR}, repeat: 3, when: $(index != 1), tie: {{weight: a.0.weight}}}}
""")
    assert model.a[0] is model.a[2]
    assert model.b[2].weight is model.a[0].weight


def test_an_output_is_carried_under_the_name_that_the_node_gives_it():
    model = checked("""
nodes: [{id: rnn, type: GRU, repeat: 2, params: {hidden_size: 4}, outputs: [y, h_0]}]
""")
    torch.testing.assert_close(model(X), model.rnn[1](*model.rnn[0](X))[0])


def test_when_may_ask_whether_a_slot_is_filled():
    text = "params: {norm: {role: norm, default: identity, optional: true}}\nnodes: [{type: ReLU, when: $norm}]"
    assert torch.equal(checked(text)(X), X.relu())
    assert torch.equal(checked(text, overrides={"norm": None})(X), X)


def test_a_role_supplies_the_params_that_a_slots_node_may_leave_out():
    text = """
modelkiln: 1
inputs: {x: {shape: [B, T, 4]}}
blocks:
  mine:
    role: attention
    params: {d_model: {type: int}, n_heads: {type: int}, max_seq_len: {type: int}, n_kv_heads: {type: int},
             dropout: {type: float}}
    nodes: [{expr: x * n_kv_heads + dropout}]
nodes: [{id: a, type: mine, params: {n_heads: 2, max_seq_len: 8}}]
"""
    assert torch.equal(checked(text, X[None])(X[None]), 2 * X[None])


def test_a_formula_can_name_the_dtype_that_the_model_is_compiled_in():
    text = f"""
modelkiln: 1
inputs: {{t: {{shape: [B], dtype: int64}}}}
nodes: [{{expr: "to(t[:, None] / arange(1, 5), model_dtype)"}}, {{id: fc, {LINEAR}}}]
"""
    assert module_of(planned(text, dtype="bfloat16"))(torch.arange(2)).dtype is torch.bfloat16


@pytest.mark.parametrize("inputs", ["[x, x]", "{x: x}"])
def test_a_chain_goes_on_past_a_skipped_copy(inputs):
    model = checked(f"""
blocks: {{Double: {{inputs: {{x: {{}}, spare: {{optional: true}}}}, nodes: [{{expr: 2 * x}}]}}}}
nodes: [{{id: a, type: Double, inputs: {inputs}, repeat: 4, when: $(index != 2)}}]
""")
    assert torch.equal(model(X), 8 * X)


def test_a_formula_chains_and_hands_on_the_value_that_it_names_first():
    formula = 'expr: "2 * rnn + rnn.h_n[0][:, None]"'
    model = checked(
        f"""
modelkiln: 1
inputs: {{x: {{shape: [B, T, 4]}}}}
nodes:
  - {{id: rnn, type: GRU, params: {{hidden_size: 4, batch_first: true}}}}
  - {{id: twice, {formula}, repeat: 2}}
  - {{id: never, {formula}, when: false}}
outputs: {{twice: twice, never: never}}
""",
        X[None],
    )
    steps, last = model.rnn(X[None])
    torch.testing.assert_close(model(X[None]), (4 * steps + 3 * last[0][:, None], steps))


def test_a_list_in_a_repeated_formula_is_not_what_chains():
    model = checked(f"""
nodes:
  - {{id: fc, {LINEAR}, repeat: 2, chain: false}}
  - {{expr: "fc[:][index] * x", repeat: 2}}
""")
    torch.testing.assert_close(model(X), model.fc[1](X) * model.fc[0](X) * X)


def test_a_repeated_formula_carries_results_that_are_named_like_its_operands():
    model = checked("""
nodes:
  - {id: v, expr: cos(x)}
  - {id: steps, expr: "[x + v, v - x]", outputs: [x, v], repeat: 3}
  - expr: steps.x * steps.v
""")
    x, v = X, X.cos()
    for _ in range(3):
        x, v = x + v, v - x
    torch.testing.assert_close(model(X), x * v)


def test_uses_of_a_shared_block_may_split_into_different_numbers_of_pieces():
    model = checked("""
blocks:
  Front:
    nodes:
      - {id: parts, type: Split, params: {split_size_or_sections: 2, dim: 1}}
      - {id: fc, type: Linear, inputs: parts.0, params: {out_features: 6}}
nodes: [{id: front, type: Front, repeat: 2, share: front}]
""")
    fc = model.front[0].fc
    assert model.front[1].fc is fc
    torch.testing.assert_close(model(X), fc(fc(X[:, :2])[:, :2]))


def test_one_attention_module_may_be_called_with_and_without_is_causal():
    model = checked(
        """
modelkiln: 1
inputs: {x: {shape: [T, 4]}}
nodes:
  - {id: first, type: MultiheadAttention, params: {num_heads: 2, is_causal: true}, share: attention}
  - {id: second, type: MultiheadAttention, params: {num_heads: 2}, share: attention}
"""
    )
    y = model.first(X, X, X, attn_mask=nn.Transformer.generate_square_subsequent_mask(3))[0]
    torch.testing.assert_close(model(X), model.first(y, y, y)[0])


def test_an_override_beats_the_params_of_a_slots_value():
    text = "params: {ffn: {role: feedforward, default: {name: swiglu, hidden_dim: 6}}}\nnodes: [{id: f, type: $ffn}]"
    model = checked(text, overrides={"f.hidden_dim": 9})
    assert {tuple(each.shape) for each in model.parameters()} == {(9, 4), (4, 9)}


def test_sizes_hold_where_a_cache_is_not_passed():
    text = """
modelkiln: 1
inputs: {x: {shape: [4, T]}, past: {shape: [4, P], optional: true}}
nodes:
  - {id: all, expr: "x if past is None else cat([past, x], 1)"}
  - {id: window, expr: "all[:, -2:]", expect: [4, S]}
  - expr: sum(window, 1) / S
"""
    x = X.T
    model = checked(text, x)
    torch.testing.assert_close((model(x[:, :1]), model(x[:, :1], x)), (x[:, 0], (x[:, -1] + x[:, 0]) / 2))
    with_conv = text + "  - {id: conv, type: Conv1d, inputs: all, params: {out_channels: 1, kernel_size: 2}}"
    assert planned(with_conv).constraints.describe() == ["P + T >= 2"]


def test_an_optional_context_of_attention_has_a_length_of_its_own():
    text = """
modelkiln: 1
inputs: {x: {shape: [T, 4]}, context: {shape: [S, 4], optional: true}}
nodes: [{id: attn, type: MultiheadAttention, inputs: [x, context], params: {num_heads: 2}}]
"""
    assert planned(text).constraints.describe() == []
    context = torch.randn(5, 4)
    model = checked(text, X, context, check_inputs=True)
    expected = model.attn(X, context, context)[0], model.attn(X, X, X)[0]
    torch.testing.assert_close((model(X, context), model(X)), expected)
