"""The Fourier transforms of model.py, for ONNX.

ONNX Runtime's DFT is fast and exact only where the length is a power of two. At other lengths it is off by 4e-5 of the
largest value at 400 points, and by 1e-3 at 16,000. So a short transform is a product with a matrix, which is also ten
times as fast, and a long or dynamic one is computed in float64.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_LONGEST_PRODUCT = 1024
"""The matrix of this length takes 4 MiB."""


def _exact_dtype(x: Tensor, length: int) -> torch.dtype:
    is_power_of_two = isinstance(length, int) and length.bit_count() == 1
    return torch.promote_types(x.dtype, torch.float32) if is_power_of_two else torch.float64


def _fitted(x: Tensor, length: int) -> Tensor:
    """Cut, or padded with zeros, along its last axis."""
    return F.pad(x, [0, length]).narrow(-1, 0, length)


def _rfft(x: Tensor, n: int | None, dim: int, norm: str | None) -> Tensor:
    rows = x.movedim(dim, -1) if n is None else _fitted(x.movedim(dim, -1), n)
    length = rows.size(-1)
    if isinstance(length, int) and length <= _LONGEST_PRODUCT and length.bit_count() > 1:
        rows = rows.to(torch.promote_types(x.dtype, torch.float32))
        waves = np.fft.rfft(np.eye(length), norm=norm)  # type: ignore[arg-type]
        basis = torch.tensor(waves.view(np.float64), dtype=rows.dtype)
        spectrum: Tensor = (rows @ basis).unflatten(-1, (-1, 2))
    else:
        spectrum = torch.view_as_real(torch.fft.rfft(rows.to(_exact_dtype(x, length)), norm=norm))
    return spectrum.movedim(-2, dim % x.dim()).to(x.dtype)


def _irfft(spectrum: Tensor, n: int | None, dim: int, norm: str | None) -> Tensor:
    axis = dim % (spectrum.dim() - 1)
    length = 2 * (spectrum.size(axis) - 1) if n is None else n
    parts = _fitted(spectrum.movedim(axis, -1), length // 2 + 1).to(_exact_dtype(spectrum, length))
    # The whole spectrum is spelled out, since only the newest runtimes invert half of one.
    bins = torch.arange(length, device=parts.device)
    real, imaginary = parts.index_select(-1, torch.minimum(bins, length - bins)).unbind(-2)
    whole = torch.complex(real, torch.where(2 * bins > length, -imaginary, imaginary))
    signal = torch.view_as_real(torch.fft.ifft(whole, norm=norm))[..., 0]
    return signal.movedim(-1, axis).to(spectrum.dtype)


def _fft(spectrum: Tensor, n: int | None, dim: int, norm: str | None, inverse: bool) -> Tensor:
    axis = dim % (spectrum.dim() - 1)
    parts = spectrum.movedim(axis, -1) if n is None else _fitted(spectrum.movedim(axis, -1), n)
    z = torch.complex(*parts.to(_exact_dtype(spectrum, parts.size(-1))).unbind(-2))
    result = torch.fft.ifft(z, norm=norm) if inverse else torch.fft.fft(z, norm=norm)
    return torch.view_as_real(result).movedim(-2, axis).to(spectrum.dtype)


def _stft(
    x: Tensor,
    n_fft: int,
    hop_length: int,
    win_length: int,
    window: Tensor | None,
    center: bool,
    pad_mode: str,
    normalized: bool,
    onesided: bool,
) -> Tensor:
    rows = x.reshape(-1, 1, x.size(-1)).to(torch.promote_types(x.dtype, torch.float32))
    rows = F.pad(rows, [n_fft // 2] * 2, pad_mode) if center else rows
    taper, before = rows.new_ones(win_length) if window is None else window.to(rows.dtype), (n_fft - win_length) // 2
    frames = rows[:, 0].unfold(1, n_fft, hop_length) * F.pad(taper, [before, n_fft - win_length - before])
    spectra = _rfft(frames, None, -1, "ortho" if normalized else None).transpose(1, 2)
    if not onesided:
        conjugates = spectra[:, 1 : (n_fft + 1) // 2].flip(1) * spectra.new_tensor([1, -1])
        spectra = torch.cat([spectra, conjugates], 1)
    return spectra.reshape(*x.shape[:-1], *spectra.shape[1:]).to(x.dtype)


DECOMPOSITIONS: dict[object, Callable[..., Any]] = {
    "_rfft": _rfft,
    "_irfft": _irfft,
    "_fft": _fft,
    "_stft": _stft,
}
