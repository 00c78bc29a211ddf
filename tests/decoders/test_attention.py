"""Rotary positions and `attention`, against the attention layers of transformers and against the plain definition."""

import itertools
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from modelkiln import torch_compat
from modelkiln_service.shapes import evaluate
from tests.decoders.support import FORMATS, assert_matches, give_weights, opened
from tests.formulas.families import decoders as plain
from tests.support import analysed, built, planned

SPEC = Path(__file__).parent / "attention.yaml"
CONTEXT = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **CONTEXT}
YARN = {"rope_type": "yarn", "factor": 16.0, "beta_fast": 4.0, "truncate": False, **CONTEXT}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [2, 4, 7.5], "factor": 16.0, **CONTEXT}

# By model_type: our params, and the fields of its config.
MODELS = {
    "llama": ({"scaling": LLAMA3}, {}),
    "mistral": ({"scaling": {"rope_type": "linear", "factor": 4.0}, "window": 5}, {"sliding_window": 5}),
    "gemma2": (
        {"window": 7, "softcap": 2.0, "scale": 0.25},
        {"sliding_window": 7, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    ),
    "gpt_oss": ({"scaling": YARN, "window": 4, "has_sinks": True, "bias": True}, {"sliding_window": 4}),
    "glm": ({"scaling": LONGROPE, "rotated": 6, "interleaved": True, "bias": False}, {"attention_bias": False}),
}


def one_layer(model_type, params, fields):
    from transformers import AutoConfig, AutoModel

    share = params.get("rotated", 8) / 8
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": share, **params.get("scaling", {})}
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    rest = {"num_hidden_layers": 1, "intermediate_size": 8, "vocab_size": 8, "pad_token_id": 0}
    config = AutoConfig.for_model(
        model_type, rope_parameters=rope, max_position_embeddings=512, **sizes, **rest, **fields
    )
    return AutoModel.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("model_type", MODELS)
def test_it_is_the_attention_of_transformers(model_type, format_name, tmp_path):
    plan, model = planned(SPEC, overrides=MODELS[model_type][0]), one_layer(model_type, *MODELS[model_type])
    ours, theirs, seen = opened(plan, format_name, tmp_path), give_weights(model.layers[0].self_attn, plan), {}
    theirs.register_forward_hook(lambda _, __, named, results: seen.update(named, y=results[0]), with_kwargs=True)
    torch.manual_seed(0)
    # One token, one document, and packed ones that reach past the original context and past one block of queries.
    for rows in ([[1]], [[9], [9]], [[3, 1, 8], [10, 1, 1]], [[200, 100], [40, 260]]):
        positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
        model(inputs_embeds=torch.randn(*positions.shape, 32), position_ids=positions, use_cache=False)
        x = seen["hidden_states"]
        assert_matches(ours, [x, positions], theirs, seen["y"], x, tolerance=1e-4)


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 8},
        {**LLAMA3, "original_max_position_embeddings": 8192},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768, "beta_fast": None},
        {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 0.7, "original_max_position_embeddings": 4096},
        {**YARN, "attention_factor": 0.5, "beta_fast": 1, "beta_slow": 1},
        {"rope_type": "dynamic", "factor": 4.0, "max_position_embeddings": 4096},
        {"rope_type": "dynamic", "factor": 4.0, "max_position_embeddings": 2**17},
        {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 64, "max_position_embeddings": 4096},
    ],
)
def test_tables_are_those_of_transformers_at_a_real_width_and_length(scaling):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    nodes = [{"id": "tables", "expr": "rope_tables(positions, 128, 500000, scaling)"}]
    inputs, params = (
        {"positions": {"shape": ["B", "T"], "dtype": "int64"}},
        {"scaling": {"type": "dict", "optional": True}},
    )
    spec = {"modelkiln": 1, "params": params, "inputs": inputs, "nodes": nodes, "outputs": {"cos": "tables.cos"}}
    ours = built(spec, overrides={"scaling": scaling}, dtype="bfloat16")
    rope = {"rope_theta": 5e5, **(scaling or {})}
    context = rope.pop("max_position_embeddings", 2**17)
    config = LlamaConfig(head_dim=128, max_position_embeddings=context, rope_parameters=rope)
    positions = torch.arange(0, 2**17, 997)[None]
    expected = LlamaRotaryEmbedding(config)(torch.ones(1), positions)[0][..., :64]
    torch.testing.assert_close(ours(positions), expected, rtol=0, atol=2e-3)


def formula(text, **shapes):
    inputs = {name: shape if isinstance(shape, dict) else {"shape": shape} for name, shape in shapes.items()}
    return {"modelkiln": 1, "inputs": inputs, "nodes": [{"id": "y", "expr": text}]}


def attending(**options):
    spelled = "".join(f", {name}={value}" for name, value in options.items())
    cache = {"shape": ["B", 2, "P", 4], "optional": True}
    return formula(
        f"attention(q, k, v, mask, past_key=old_k, past_value=old_v{spelled})",
        q=["B", 4, "T", 4],
        k=["B", 2, "T", 4],
        v=["B", 2, "T", 4],
        old_k=cache,
        old_v=cache,
        mask={"shape": ["B", 1, 1, "S"], "dtype": "bool", "optional": True},
    )


@pytest.mark.parametrize(
    ("is_causal", "window", "softcap"), list(itertools.product([True, False], [None, 3, 280], [None, 1.5]))
)
def test_every_path_gives_the_plain_definition(is_causal, window, softcap):
    options = {"is_causal": is_causal, "window": window, "softcap": softcap}
    model, generator = built(attending(**options)), torch.Generator().manual_seed(0)
    for (queries, past), is_masked in itertools.product(
        [(1, 0), (1, 300), (16, 2), (17, 0), (20, 290), (530, 0)], [0, 1]
    ):
        q, k, v, old_k, old_v = (
            torch.randn(2, heads, length, 4, generator=generator, requires_grad=True)
            for heads, length in [(4, queries), (2, queries), (2, queries), (2, past), (2, past)]
        )
        # Padding on the left leaves some queries no key at all.
        mask = (torch.arange(past + queries) >= torch.tensor([0, 4]).view(2, 1, 1, 1)) if is_masked else None
        expected = plain.attention(q, k, v, mask, past_key=old_k, past_value=old_v, **options)
        for cache in [(old_k, old_v), *[(None, None)] * (past == 0)]:
            actual, sources = model(q, k, v, *cache, mask), [q, k, v, *cache[: 2 * bool(past)]]
            torch.testing.assert_close(actual, expected)
            gradients = [torch.autograd.grad(y.square().sum(), sources, retain_graph=True) for y in (actual, expected)]
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("magnitude", [0, 1, 30])
def test_other_precisions_stay_finite_and_close(dtype, magnitude):
    model = torch_compat.script(built(attending(is_causal=True, window=3, softcap=2.0)))
    torch.manual_seed(0)
    q, k, v, old = ((magnitude * torch.randn(1, heads, 5, 4)).to(dtype).requires_grad_() for heads in (4, 2, 2, 2))
    mask = torch.arange(10).view(1, 1, 1, 10) > 6
    actual = model(q, k, v, old, old, mask)
    expected = plain.attention(q, k, v, mask, is_causal=True, window=3, softcap=2.0, past_key=old, past_value=old)
    torch.testing.assert_close(actual, expected, rtol=0.03, atol=0.03 * magnitude)
    assert all(each.isfinite().all() for each in torch.autograd.grad(actual.sum(), [q, k, v, old]))


def test_a_window_costs_in_step_with_the_length():
    plan = planned(attending(is_causal=True, window=512))
    model, work = built(attending(is_causal=True, window=512)), {}
    for length in (4096, 8192):
        q, k = torch.empty(1, 4, length, 4, device="meta"), torch.empty(1, 2, length, 4, device="meta")
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model(q, k, k)
        work[length] = counter.get_total_flops() // 2
        # A block of 256 queries meets up to 255 keys more than each query sees.
        assert 1 < work[length] / evaluate(plan.macs, {"B": 1, "T": length, "P": 0}) < 1.5
    assert work[8192] / work[4096] < 2.1


def test_dropout_follows_the_mode():
    model, x = (
        built(formula("attention(x, x, x, dropout_p=0.5, softcap=5)", x=["B", 2, "T", 4])),
        torch.randn(2, 2, 9, 4),
    )
    assert not torch.equal(model(x), model(x))
    torch.testing.assert_close(model.eval()(x), plain.attention(x, x, x, softcap=5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cached_step_in_half_precision_is_as_exact_as_the_whole_pass(dtype):
    model, generator = built(attending(is_causal=True)), torch.Generator().manual_seed(0)
    q, k, v = ((scale * torch.randn(1, 4, 64, 4, generator=generator)).to(dtype) for scale in (200, 200, 1))
    k, v = k[:, :2], v[:, :2]
    actual = model(q[:, :, 60:], k[:, :, 60:], v[:, :, 60:], k[:, :, :60], v[:, :, :60])
    torch.testing.assert_close(actual, model(q, k, v)[:, :, 60:], rtol=0.01, atol=0.01)


def test_an_empty_past_is_none_under_a_mask_of_the_lowest_float():
    text = "attention(x, x, x, mask, past_key=past, past_value=past)"
    model = built(formula(text, x=[1, 2, "T", 4], mask=["T", "S"], past={"shape": [1, 2, "P", 4], "optional": True}))
    x, mask = torch.randn(1, 2, 3, 4), torch.full((3, 3), torch.finfo().min)
    torch.testing.assert_close(model(x, mask, x[:, :, :0]), model(x, mask))


def test_a_cache_that_was_forgotten_is_an_error():
    x, ids = torch.randn(1, 2, 3, 4), torch.zeros(1, 9, dtype=torch.int64)
    with pytest.raises(ValueError, match="needs both past_key and past_value"):
        built(attending())(x.repeat(1, 2, 1, 1), x, x, x, None)
    past, documents = {"shape": [1, 2, "P", 4], "optional": True}, {"shape": [1, "S"], "dtype": "int64"}
    text = "attention(x, x, x, documents=ids, past_key=past, past_value=past)"
    with pytest.raises(ValueError, match="has 3 keys, and documents for 9"):
        built(formula(text, x=[1, 2, "T", 4], ids=documents, past=past))(x, ids)


@pytest.mark.parametrize(("queries", "constraint"), [("T", "S == P + T"), (1, "S == P + 1")])
def test_a_mask_over_past_and_new_keys_leaves_the_past_free_to_be_absent(queries, constraint):
    for order in (1, -1):
        spec = attending(is_causal=True)
        for name in "qkv":
            spec["inputs"][name]["shape"][2] = queries
        spec["inputs"] = dict(list(spec["inputs"].items())[:3] + list(spec["inputs"].items())[3:][::order])
        assert planned(spec).constraints.describe() == [constraint]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("attention(x[0], x[0], x[0])", "wants a query of [batch, heads, length, width], with 4 axes"),
        ("attention(x, x[:, :3], x[:, :3])", "cannot share 3 key and value heads among 4 query heads"),
        (
            "attention(x, x[:, :, :2], x[:, :, :2], is_causal=True)",
            "of which the queries are the last, to be at least 5",
        ),
        ("attention(x, x, x, window=0)", "has window 0, which should be positive"),
        ("attention(x, x, x, past_key=x)", "has only one of past_key and past_value"),
        ("attention(x, x, x, sinks=x[0, 0, 0])", "wants sinks, one for each head, of shape [4], and has [8]"),
        (
            "attention(x, x, x, documents=long(x[:, 0, :, 0]), past_key=x, past_value=x)",
            "of shape [2, 10], and has [2, 5]",
        ),
        ("rope(x, x, x)", "has tables that rotate 16 features, and a tensor with 8"),
        (
            "rope(x, x[0, :, :, :4], x[0, :, :, :4])",
            "cannot broadcast the positions of the tables from [4, 1, 5] to [2, 4, 5]",
        ),
        ("rope_tables(arange(5), 7)", "has width 7, which should be even and positive"),
        ("rope_tables(arange(5), 8, scaling={'factor': 2})", "has a scaling without exactly one rope_type"),
        ("rope_tables(arange(5), 8, scaling={'type': 'axial'})", "has the unknown rope_type 'axial'"),
        ("rope_tables(arange(5), 8, scaling={'type': 'dynamic', 'factor': 2})", "max_position_embeddings is missing"),
        ("rope_tables(arange(5), 8, scaling={'type': 'linear'})", "has a linear scaling whose factor is missing"),
        ("rope_tables(arange(5), 8, scaling={'type': 'linear', 'facter': 2})", "with the unknown field 'facter'"),
        ("rope_tables(arange(5), 8, scaling={'type': 'linear', 'factor': 0})", "whose factor should be greater than"),
        (
            "rope_tables(arange(5), 8, scaling={'type': 'linear', 'factor': x})",
            "a dict has each key once, with a fixed value",
        ),
        ("rope_tables(arange(5), 8, scaling={type: 'linear'})", "has the dict `{type: 'linear'}`"),
        (f"rope_tables(arange(5), 8, scaling={LONGROPE})", "whose short_factor has 3 numbers, for 4 pairs of features"),
    ],
)
def test_mistakes(text, message):
    (diagnostic,) = analysed(formula(text, x=[2, 4, 5, 8])).diagnostics
    assert diagnostic.is_error
    assert message in diagnostic.message


def test_frequencies_in_half_precision_get_a_warning():
    spec = formula("rope_tables(arange(9), frequencies)[0]", frequencies=[4])
    assert analysed(spec).diagnostics == ()
    (warning,) = analysed(spec, dtype="bfloat16").diagnostics
    assert "has frequencies in bfloat16, which gives wrong angles" in warning.message
