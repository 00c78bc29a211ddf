"""Loading a model with Python plugins: it costs little memory, and gives what torch's plain construction gives."""

import copy
import importlib
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from modelkiln import LoadError, torch_compat
from modelkiln.loading.modules import construct, materialize
from modelkiln_service.backends.source import lower
from modelkiln_service.registry import Registry, RegistrySettings
from tests.client.helpers import chain, linear, succeed
from tests.support import planned

LIBRARY = Path(__file__).parent / "library"
WIDTH = 576
"""A float32 matrix of this width is just large enough to be put on meta."""


def manifest(tensors=()):
    """As much of one as `construct` reads."""
    return SimpleNamespace(plugins=[SimpleNamespace(module="hoarders")], tensors=tensors)


@pytest.fixture(autouse=True)
def hoarders(monkeypatch):
    monkeypatch.syspath_prepend(LIBRARY)
    return importlib.import_module("hoarders")


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    return Registry(RegistrySettings(tmp_path_factory.mktemp("registry"), (LIBRARY,)), may_import=True)


def plugin(name, width=WIDTH, **more):
    return {"id": "own", "type": "NnModule", "params": {"factory": f"hoarders:{name}", "args": [width]}, **more}


def plan_of(registry, *nodes, dtype="float32", width=WIDTH, **more):
    return planned(chain(linear("fc", width), *nodes, shape=("B", width), **more), registry=registry, dtype=dtype)


def plainly(source):
    exec(source, names := {})
    return names["Model"]()


def filled(model, reference):
    materialize(model, "cpu", ())
    model.load_state_dict(reference.state_dict())
    return model


def assert_loads(plan, *, real=()):
    source = lower(plan)
    state = torch.get_rng_state()
    model = construct(source.encode(), manifest(), on_meta=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert {key for key, tensor in model.state_dict().items() if not tensor.is_meta} == set(real)
    reference = plainly(source)
    x = torch.randn(3, WIDTH, dtype=reference.fc.weight.dtype)
    torch.testing.assert_close(filled(model, reference)(x), reference(x), rtol=0, atol=0)
    return model, reference, x


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["Stored", "Initialised", "Table", "Placed", "Reader", "Hidden", "Seeded", "Ordered"])
def test_a_plugin_gives_what_plain_construction_gives(registry, name, dtype):
    assert_loads(plan_of(registry, plugin(name), dtype=dtype))


@pytest.mark.parametrize(
    ("node", "dtype", "real"),
    [
        (plugin("Listed"), "float32", []),
        (plugin("Listed"), "bfloat16", []),
        (plugin("Viewed"), "float32", ["own.weight", "own.bias"]),
        (plugin("Stored", tie={"weight": "fc.weight"}), "float32", []),
        (plugin("Displaced", tie={"weight": "fc.weight"}), "float32", []),
    ],
)
def test_second_references_and_ties_hold(registry, node, dtype, real):
    assert_loads(plan_of(registry, node, dtype=dtype), real=real)


def test_so_does_one_to_a_large_buffer_that_a_cast_replaces(registry):
    source = lower(plan_of(registry, plugin("Listed"), dtype="bfloat16")).replace(str(WIDTH), "1024")
    model = construct(source.encode(), manifest(), on_meta=True)
    assert model.own.shift.is_meta
    assert torch.equal(model.own.again[0][0], torch.ones(1024, 1024).tril())


def test_a_stored_dtype_strands_no_second_reference(registry):
    plan = plan_of(registry, plugin("Listed"))
    stored = [SimpleNamespace(name=each.name, aliases=(), dtype="float32") for each in plan.tensors]
    torch.set_default_dtype(torch.float64)
    try:
        model = construct(lower(plan).replace(".float()", "").encode(), manifest(stored), on_meta=True)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(model.own.again[0][0].float(), torch.ones(WIDTH, WIDTH).tril())


def test_plugins_in_repeats_and_blocks_are_found(registry):
    block = {"inputs": {"x": {"shape": ["B", WIDTH]}}, "nodes": [plugin("Table", repeat=2)]}
    assert_loads(plan_of(registry, {"type": "pair", "repeat": 2}, blocks={"pair": block}))


def test_a_parameter_keeps_its_class_attributes_and_hooks(registry, hoarders):
    model, _, x = assert_loads(plan_of(registry, plugin("Marked")))
    model(x).sum().backward()
    assert type(model.own.weight) is hoarders.Tagged and model.own.weight.decays is False
    assert model.own.weight.grad.any() and not model.own.bias.grad.any()


def test_a_cache_of_small_tables_is_left_with_true_values(registry, hoarders):
    source = lower(plan_of(registry, plugin("Stored")))
    hoarders.ramp.cache_clear()
    model = construct(source.replace("Stored", "Cached").encode(), manifest(), on_meta=True)
    assert model.own.scale.is_meta and model.own.saved.is_meta
    with pytest.raises(ValueError, match="no"):
        construct(source.replace("Stored", "Failing").encode(), manifest(), on_meta=True)
    assert hoarders.ramp.cache_info().currsize == 3
    for purpose in ("copied", "failed"):
        assert torch.equal(hoarders.ramp(WIDTH, purpose), hoarders.ramp.__wrapped__(WIDTH, purpose))


@pytest.mark.parametrize("make", ["masked", "written", "untouched", "drawn"])
@pytest.mark.parametrize("width", [8, WIDTH])
def test_so_is_a_cache_that_a_constructor_fills_in_any_way(registry, hoarders, make, width):
    source = lower(plan_of(registry, plugin("Stored"))).replace(f"Stored({WIDTH})", f"Shared({width}, {make!r})")
    hoarders.shared_table.cache_clear()
    model = construct(source.encode(), manifest(), on_meta=True)
    assert model.own.fc.weight.is_meta and model.own.table is hoarders.shared_table(width, make)
    assert torch.equal(model.own.table, hoarders.shared_table.__wrapped__(width, make))


def test_a_large_parameter_that_escapes_its_module_is_an_error(registry, hoarders):
    source = lower(plan_of(registry, plugin("Stored"))).replace("Stored", "Borrowing")
    with pytest.raises(LoadError, match="kept a large parameter outside its module"):
        construct(source.encode(), manifest(), on_meta=True)
    hoarders.shared_layer.cache_clear()


def keeping_then_deriving(registry, kind):
    source = lower(plan_of(registry, plugin("Stored"), plugin("Table") | {"id": "later"}))
    for stand_in, name in (("Stored", "Keeping"), ("Table", "Deriving")):
        source = source.replace(f"{stand_in}({WIDTH})", f"{name}({WIDTH}, {kind!r})")
    return construct(source.encode(), manifest(), on_meta=True)


def test_a_large_table_that_one_plugin_stores_has_its_values_for_the_next(registry, hoarders):
    hoarders.shared_table.cache_clear()
    model = keeping_then_deriving(registry, "table")
    hoarders.shared_table.cache_clear()
    assert model.own.table.is_meta
    assert torch.equal(model.later.corner, torch.ones(4, 4).tril())


def test_reading_another_plugins_large_parameter_is_an_error(registry, hoarders):
    with pytest.raises(LoadError, match="needs the values of a tensor that it shares"):
        keeping_then_deriving(registry, "layer")
    hoarders.shared_layer.cache_clear()


def test_a_tensor_that_a_parameter_was_made_of_still_shares_its_memory(registry):
    assert_loads(plan_of(registry, plugin("Wrapped")), real=["own.weight"])


def test_the_result_can_be_copied_pickled_and_scripted(registry):
    model, reference, x = assert_loads(plan_of(registry, plugin("Table")))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch_compat.script(model)):
        torch.testing.assert_close(other(x), reference(x))
    assert not any(each.is_meta for each in type(model)().parameters())


def test_threads_load_at_once(registry):
    source = lower(plan_of(registry, plugin("Seeded", repeat=3)))
    reference, x, state = plainly(source), torch.randn(3, WIDTH), torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(construct, source.encode(), manifest(), on_meta=True) for _ in range(8)]
        while not all(each.done() for each in loads):
            assert torch.ones(WIDTH, WIDTH).numpy().all()
    assert torch.equal(torch.get_rng_state(), state)
    for model in (each.result() for each in loads):
        assert model.fc.weight.is_meta
        assert torch.equal(filled(model, reference)(x), reference(x))


PEAK = """
import json, sys
sys.path.append(sys.argv[1])
from pathlib import Path
from types import SimpleNamespace
from modelkiln.loading.modules import construct

def peak_mib():  # Unlike ru_maxrss, this does not start at the parent's.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024

manifest = SimpleNamespace(plugins=[SimpleNamespace(module="hoarders")], tensors=[])
small, large = json.load(sys.stdin)
construct(small.encode(), manifest, on_meta=True)  # Pays for the imports.
before = peak_mib()
construct(large.encode(), manifest, on_meta=True)
print(peak_mib() - before)
"""


def growth_mib(small, large):
    return int(succeed(sys.executable, "-c", PEAK, LIBRARY, stdin=json.dumps([small, large])))


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("name", "width", "repeat", "limit_mib"),
    [("Direct", 8192, 1, 30), ("Scaled", 2048, 1, 100), ("Initialised", 2048, 8, 100), ("Summed", 1024, 100, 60)],
)
def test_peak_memory_is_at_most_one_plugins(registry, name, width, repeat, limit_mib):
    """Each model has at least 500 MiB of weights."""
    small = lower(plan_of(registry, plugin(name, repeat=repeat)))
    assert growth_mib(small, small.replace(str(WIDTH), str(width))) < limit_mib


def llama(registry, width, depth):
    config = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": depth, "vocab_size": 1024}
    node = {"id": "lm", "type": "hf_causal_lm", "params": {"config": "LlamaConfig", "num_attention_heads": 4, **config}}
    spec = {"modelkiln": 1, "inputs": {"x": {"shape": ["B", 5], "dtype": "int64"}}, "nodes": [node]}
    return lower(planned(spec, registry=registry, dtype="bfloat16"))


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_hugging_face_llama_gets_its_rotary_table_and_no_weights(registry):
    small = llama(registry, WIDTH, 2)
    model, reference = construct(small.encode(), manifest(), on_meta=True), plainly(small)
    assert all(each.is_meta for each in model.parameters())
    tokens = torch.randint(1024, (2, 5))
    assert torch.equal(filled(model, reference)(tokens), reference(tokens))
    assert growth_mib(small, llama(registry, 2048, 4)) < 30
