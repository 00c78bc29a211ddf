"""The client's calls, against a real server."""

import hashlib
import json
import os
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import modelkiln
from modelkiln import (
    BuildError,
    Client,
    Document,
    FileError,
    Input,
    InvalidRequestError,
    InvalidSpecError,
    Layer,
    Manifest,
    Model,
    NotFoundError,
)
from tests.client.helpers import BROKEN, LARGE, LLAMA, MISH, TINY_LLAMA, Proxy, chain, closed_port, linear


def test_every_public_name_resolves():
    assert {getattr(modelkiln, name).__name__ for name in modelkiln.__all__} == set(dir(modelkiln))


def test_a_report_gives_shapes_and_counts(kiln):
    report = kiln.validate(MISH)
    assert report.valid
    assert report.parameter_count == 8 * 16 + 16 + 16 * 2 + 2
    assert [(output.shape, output.dtype) for output in report.outputs] == [(["B", 2], "float32")]
    assert kiln.validate(MISH, sizes={"B": 5}, dtype=torch.bfloat16).outputs[0].shape == [5, 2]


def test_every_form_of_a_spec_is_one_model(kiln, tmp_path):
    data = chain(linear("fc", 3), outputs={"y": "fc"})
    path = tmp_path / "a model.json"
    path.write_text(json.dumps(data))
    x = Input("x", ["B", 8])
    built = Model(x, {"y": Layer("Linear", "fc", out_features=3)(x)})
    forms = [data, path, str(path), Document(json.dumps(data)), built, built.to_proto()]
    assert len({kiln.compile(form).manifest.plan_digest for form in forms}) == 1


def test_a_name_is_a_preset_unless_it_is_a_file(kiln, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny_gpt").mkdir()
    (tmp_path / "llama").write_bytes(MISH.read_bytes())
    assert kiln.validate("tiny_gpt").name == "tiny_gpt"
    assert kiln.validate("llama").name == "mish_classifier"
    with pytest.raises(FileError, match=r"^cannot read tiny_gpt\.yaml: no such file or directory$"):
        kiln.validate("tiny_gpt.yaml")


def test_a_hub_name_without_its_scheme_is_told_from_a_path(kiln, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with pytest.raises(FileError, match=r"; for a model on the hub, write hf://Qwen/Qwen3-0\.6B$"):
        kiln.validate("Qwen/Qwen3-0.6B")
    for path in ("models/absent", "absent/model.yaml", "./absent"):
        with pytest.raises(FileError, match=r"no such file or directory$"):
            kiln.validate(path)


@pytest.mark.parametrize(
    ("spec", "error", "way_out"),
    [
        ("net.py", FileError, "modelkiln capture FILE.py:NAME"),
        ("model.safetensors", FileError, "give it as the weights"),
        (torch.nn.Identity(), TypeError, "Identity is a torch module: modelkiln.capture"),
    ],
)
def test_a_model_that_is_no_spec_is_shown_the_way(kiln, spec, error, way_out):
    with pytest.raises(error, match=way_out):
        kiln.validate(spec)


def test_overrides_take_numpy_values_and_keep_strings_as_strings(kiln):
    spec = chain(linear("fc", "$(len(label) * width)"), params={"label": "a", "width": 1})
    report = kiln.validate(spec, overrides={"label": "null", "width": np.int64(3)})
    assert report.outputs[0].shape == ["B", 12]
    assert kiln.validate(spec, overrides={"fc.bias": np.False_}).parameter_count == 8


def test_a_library_supplies_blocks(kiln):
    library = {"modelkiln": 1, "blocks": {"Head": {"nodes": [linear("fc", 3)]}}}
    assert kiln.validate(chain({"id": "head", "type": "Head"}), libraries=[library]).parameter_count == 27


def test_nodes_are_fetched_only_when_looked_at_even_after_closing(server_address):
    with Proxy(server_address) as proxy:
        with Client(proxy.address) as kiln:
            report = kiln.validate(LLAMA)
        without_nodes = proxy.total
        nodes = {node.path: node for node in report.nodes}
        assert proxy.total > 10 * without_nodes
    assert nodes["model.layers.29.mlp.up_proj"].params["out_features"] == 1536
    copy = pickle.loads(pickle.dumps(report))
    assert (copy, copy.nodes) == (report, report.nodes)


def test_an_invalid_spec_is_a_report_from_validate_and_an_error_from_compile(kiln, tmp_path):
    report = kiln.validate(BROKEN)
    assert [(error.code, error.node) for error in report.errors] == [("shape-mismatch", "second")]
    with pytest.raises(InvalidSpecError) as raised:
        kiln.compile(BROKEN, output=tmp_path / "new" / "out")
    assert list(raised.value.diagnostics) == report.diagnostics
    assert str(pickle.loads(pickle.dumps(raised.value))) == f"the spec is not valid\n{report.errors[0]}"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (MISH, {"seed": -1}, "the seed must be a whole number from 0 to 18446744073709551615, not -1"),
        (MISH, {"formats": ["gguf"]}, "gguf"),
        (MISH, {"overrides": {"depth": object()}}, "the override depth is of type object"),
        (chain(linear("fc", {4})), {}, "the spec is not plain data: it holds a value of type set"),
        (MISH, {"partial": True}, "applies to weights, and none were given"),
        (MISH.read_text(), {}, r"pass a spec's text as Document\(text\)"),
        ("sha256:12", {}, "expected a manifest or its digest, not 'sha256:12'"),
        ("sha256:" + "0" * 64, {"seed": 0}, "a manifest fixes the whole build, so seed cannot be given with it"),
        ("sha256:" + "0" * 64, {"seed": 1}, "a manifest fixes the whole build, so seed cannot be given with it"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_wrong_arguments_are_named(kiln, spec, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        kiln.compile(spec, **options)


def test_a_port_past_the_last_is_not_taken_for_another():
    with closed_port() as address, pytest.raises(InvalidRequestError, match="a port up to 65535"):
        Client(f"127.0.0.1:{int(address.partition(':')[2]) + 2**16}")


def test_an_empty_authority_is_not_taken_for_the_default_roots(server_address, tmp_path):
    (tmp_path / "ca.pem").touch()
    with Client(server_address, ca_cert=tmp_path / "ca.pem") as kiln, pytest.raises(FileError, match="holds no PEM"):
        kiln.server_info()


def test_a_misspelt_option_is_not_ignored(kiln):
    with pytest.raises(TypeError, match="'sead'"):
        kiln.compile(MISH, sead=1)


def test_streamed_and_saved_files_are_the_same_and_match_the_manifest(kiln, tmp_path):
    events = []
    streamed = kiln.compile(LARGE, ["safetensors", "python"], seed=101, output=tmp_path / "a", progress=events.append)
    later = kiln.compile(LARGE, ["safetensors", "python"], seed=101)
    assert (streamed.cache_hit, later.cache_hit) == (False, True)
    assert later.save(tmp_path / "b") == [tmp_path / "b" / path.name for path in streamed.paths]
    for folder in (tmp_path / "a", tmp_path / "b"):
        manifest = Manifest.read(folder / "manifest.json")
        assert manifest == streamed.manifest
        digests = {path.name: f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}" for path in folder.iterdir()}
        assert digests == {file.name: file.digest for file in manifest.files} | {"manifest.json": manifest.digest}
    size = streamed.manifest.file("safetensors").size_bytes
    assert modelkiln.Progress("downloading", "model.safetensors", size, size) in events


def test_a_digest_pins_a_build_and_formats_pick_among_its_files(kiln, tmp_path):
    manifest = kiln.compile(LLAMA, ["safetensors", "python"], overrides=TINY_LLAMA, seed=2**64 - 1).manifest
    assert manifest.seed == 2**64 - 1
    assert kiln.compile(manifest.digest).manifest == pickle.loads(pickle.dumps(manifest))
    kiln.compile(manifest, ["python"], output=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["manifest.json", "model.py"]
    with pytest.raises(NotFoundError):
        kiln.compile("sha256:" + "0" * 64)


def test_a_manifest_from_the_future_is_refused():
    with pytest.raises(InvalidRequestError, match="the manifest has version 2, and this client reads 1"):
        Manifest.parse(b'{"manifest_version": 2}')


def test_an_output_that_is_a_file_is_left_alone(kiln, tmp_path):
    (taken := tmp_path / "out").write_text("mine")
    with pytest.raises(FileError, match=r"cannot write to .*out: it is not a folder"):
        kiln.compile(MISH, output=taken)
    assert taken.read_text() == "mine"


def test_no_file_appears_if_one_cannot(kiln, tmp_path):
    (taken := tmp_path / "manifest.json").mkdir()
    with pytest.raises(FileError, match=r"cannot write .*manifest\.json: it is a folder"):
        kiln.compile(MISH, output=tmp_path)
    assert list(tmp_path.iterdir()) == [taken]


def test_a_checkpoint_is_uploaded_once_and_renamed(server_address, tmp_path):
    trained = {"net.weight": torch.randn(512, 8), "net.bias": torch.randn(512)}
    save_file(trained, path := tmp_path / "trained.safetensors")
    options = {"weights": path, "renames": {"net.": "fc."}}
    with Proxy(server_address) as proxy, Client(proxy.address) as kiln:
        kiln.compile(chain(linear("fc", 512)), output=tmp_path / "out", **options)
        model = kiln.load(chain(linear("fc", 512), linear("head", 2)), partial=True, **options)
        assert path.stat().st_size < proxy.sent < 2 * path.stat().st_size
        with pytest.raises(BuildError, match=r"head\.weight"):
            kiln.compile(chain(linear("fc", 512), linear("head", 2)), **options)
    assert torch.equal(load_file(tmp_path / "out" / "model.safetensors")["fc.weight"], trained["net.weight"])
    assert torch.equal(model.fc.bias, trained["net.bias"])


def test_an_error_in_a_progress_callback_is_the_callers_own_during_an_upload(kiln, tmp_path):
    def progress(event):
        if event.stage == "uploading":
            raise KeyError(event.stage)

    save_file({"fc.weight": torch.rand(1024, 1024)}, path := tmp_path / "new.safetensors")
    with pytest.raises(KeyError, match="uploading"):
        kiln.compile(MISH, weights=path, progress=progress)


def test_a_pipe_is_refused_as_weights_without_waiting_for_a_writer(kiln, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(FileError, match="it must be a regular file"):
        kiln.compile(MISH, weights=path)


def test_a_pickle_is_refused_as_weights(kiln, tmp_path):
    torch.save({"weight": torch.zeros(1 << 20)}, path := tmp_path / "trained.pt")
    with pytest.raises(InvalidRequestError, match="pickle"):
        kiln.compile(MISH, weights=path)


def test_convert_round_trips(kiln):
    converted = kiln.convert(MISH, "json", expanded=True)
    assert "blocks" not in json.loads(converted.text)
    assert kiln.validate(Document(converted.text)).parameter_count == kiln.validate(MISH).parameter_count
    with pytest.raises(InvalidSpecError, match="shape-mismatch"):
        kiln.convert(BROKEN, "yaml", expanded=True)


def test_the_server_describes_itself(kiln):
    assert kiln.server_info().versions["torch"].startswith(torch.__version__.partition("+")[0])
    assert {"rmsnorm", "layernorm"} <= {each.name for each in kiln.list_components("norm").components}
    assert "out_features" in kiln.get_component("Linear").params_schema["properties"]
    with pytest.raises(NotFoundError, match="Dropout"):
        kiln.get_component("Dropuot")
