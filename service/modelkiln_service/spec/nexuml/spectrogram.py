"""nexuml-library's LMBE, the log-mel energies of a waveform, as a block of formulas.

Its window and filters are worked out in each call, so the block has no state.
"""

import math
from typing import Annotated, Literal

from pydantic import Field

from modelkiln_service.diagnostics import Origin
from modelkiln_service.spec.model import Block, Node
from modelkiln_service.spec.nexuml.stacks import BlockComponent

Count = Annotated[int, Field(gt=0, lt=2**31)]

# Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic from there.
_BEND_HERTZ, _BEND_MELS = 1000, 15
_LOG_STEP = math.log(6.4) / 27


def _mels(hertz: int) -> float:
    if hertz < _BEND_HERTZ:
        return hertz * _BEND_MELS / _BEND_HERTZ
    return _BEND_MELS + math.log(hertz / _BEND_HERTZ) / _LOG_STEP


class LMBE(BlockComponent):
    sample_rate: Count = 16000
    n_mels: Count = 128
    n_fft: Annotated[int, Field(gt=1, le=16384)] = 1024
    hop_length: Count = 512
    win_length: Count | None = None
    power: Count = 2
    fmin: Annotated[int, Field(ge=0, lt=2**31)] = 0
    fmax: Count = 8000
    mel_scale: Literal["slaney"] = "slaney"
    pad_mode: Literal["constant", "reflect", "replicate", "circular"] = "constant"
    use_librosa: Literal[False] = False
    to_db: bool = True
    normalize: bool = False

    def conflicts(self) -> dict[str, str]:
        too_long = {"win_length": "it should be at most n_fft"} if (self.win_length or 0) > self.n_fft else {}
        return too_long | ({"fmin": "it should be less than fmax"} if self.fmin >= self.fmax else {})

    def block(self, name: str, origin: Origin) -> Block:
        formulas = self._spectrum() | self._filters() | self._energies()
        nodes = tuple(Node(id=id, expr=text, origin=origin) for id, text in formulas.items())
        return Block(name=name, nodes=nodes, origin=origin)

    def _spectrum(self) -> dict[str, str]:
        length = self.win_length or self.n_fft
        frames = f"{self.n_fft}, {self.hop_length}, {length}, hann_window({length}, dtype=float32)"
        return {
            "channels": "unsqueeze(x, 1) if dim(x) == 2 else x",
            "spectrum": f"magnitude(stft(channels, {frames}, pad_mode={self.pad_mode!r}), {self.power})",
        }

    def _filters(self) -> dict[str, str]:
        """Triangles of equal area, each reaching from the centre of the one before to that of the next."""
        low, high, last_bin = _mels(self.fmin), _mels(self.fmax), self.n_fft // 2
        above = f"{_BEND_HERTZ} * exp((mels - {_BEND_MELS}) * {_LOG_STEP!r})"
        rise = "(hertz - edges[:-2]) / (edges[1:-1] - edges[:-2])"
        fall = "(edges[2:] - hertz) / (edges[2:] - edges[1:-1])"
        return {
            "mels": f"{low!r} + arange({self.n_mels + 2}, dtype=float32) * {(high - low) / (self.n_mels + 1)!r}",
            "edges": f"where(mels < {_BEND_MELS}, mels * {_BEND_HERTZ / _BEND_MELS!r}, {above})",
            "hertz": f"arange({last_bin + 1}, dtype=float32)[:, None] * {self.sample_rate // 2 / last_bin!r}",
            "filters": f"relu(minimum({rise}, {fall})) * 2 / (edges[2:] - edges[:-2])",
        }

    def _energies(self) -> dict[str, str]:
        energies = "t(type_as(filters, x)) @ spectrum"
        if self.to_db:
            energies = f"{10 if self.power == 2 else 20} * log10(clamp({energies}, min=1e-10))"
        over = "energies, [1, 2, 3], keepdim=True"
        normalised = {"normalised": f"(energies - mean({over})) / clamp(std({over}), min=1e-6)"}
        return {"energies": energies, **(normalised if self.normalize else {})}
