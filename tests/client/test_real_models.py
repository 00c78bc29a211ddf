"""Models of a real size: a public checkpoint from end to end, and the memory that a load takes."""

import json
import sys

import pytest
import torch

from tests.client.helpers import LLAMA, succeed

pytestmark = pytest.mark.integration

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_smollm2_goes_in_as_weights_and_its_onnx_matches_transformers(server_address, tmp_path):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM

    checkpoint = hf_hub_download(SMOLLM2, "model.safetensors")
    command = "-m", "modelkiln", "compile", LLAMA, "--weights", checkpoint, "-f", "onnx", "-o", tmp_path
    succeed(sys.executable, *command, "--server", server_address, timeout=900)

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    reference = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    for shape in [(1, 1), (1, 23), (3, 7)]:
        tokens = torch.randint(49152, shape, generator=torch.Generator().manual_seed(0))
        (logits,) = session.run(["logits"], {"tokens": tokens.numpy()})
        with torch.no_grad():
            expected = reference(tokens).logits
        print(shape, "largest difference:", (torch.from_numpy(logits) - expected).abs().max().item())
        torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=0, atol=1e-3)


def test_saving_holds_no_weights_and_loading_holds_them_once(server_address, tmp_path):
    script = f"""if True:
        import json, re, pathlib
        from modelkiln import Client

        def peak():
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

        kiln, growth = Client({server_address!r}), []
        for use in (lambda **options: kiln.compile(output="out", **options), kiln.load):
            use(spec={str(LLAMA)!r}, overrides={{"depth": 1, "vocab": 8, "hidden": 8}})
            before = peak()
            use(spec={str(LLAMA)!r})
            growth.append(peak() - before)
        print(json.dumps(growth))
    """
    saving, loading = json.loads(succeed(sys.executable, "-c", script, cwd=tmp_path))
    weight_bytes = 4 * 134_515_008
    print("growth, as a share of the weights:", saving / weight_bytes, loading / weight_bytes)
    assert saving < 0.15 * weight_bytes
    assert 0.9 * weight_bytes < loading < 1.15 * weight_bytes
