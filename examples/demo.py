"""From a spec to a trained model: validate it, compile it through a real server, load it, and train it a little.

With MODELKILN_SERVER unset, the client starts a private server and stops it afterwards.
"""

import tempfile
from pathlib import Path

import torch
from torch.nn import functional

from modelkiln import Client

SPEC = Path(__file__).with_name("llama.yaml")
SMALL = {"vocab": 128, "width": 64, "hidden": 128, "depth": 2, "heads": 4, "kv_heads": 2}
TEXT = b"A new architecture is data. If it validates, it runs. "


def main() -> None:
    with Client() as kiln, tempfile.TemporaryDirectory() as folder:
        report = kiln.validate(SPEC, overrides=SMALL)
        print(f"{SPEC.name}: {report.parameter_count:,} parameters, {report.inputs[0]} -> {report.outputs[0]}")

        print("\nA mistake is found before anything is built:")
        print(kiln.validate(SPEC, overrides=SMALL | {"heads": 6}).errors[0])

        print("\nCompiling:")
        result = kiln.compile(SPEC, ["safetensors", "torchscript", "python"], overrides=SMALL, output=folder)
        for file in result.manifest.files:
            print(f"  {file.name:18} {file.size_bytes:>9,} bytes  {file.digest[:23]}")

        model = kiln.load(result.manifest)

    print("\nTraining it to predict the next byte:")
    tokens = torch.tensor([list(TEXT)])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(41):
        loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"  step {step:2}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
