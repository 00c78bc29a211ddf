"""Fourier transforms and their windows. A spectrum is a real tensor whose last axis holds real and imaginary parts.

All are computed in float32 at least. torch has no half-precision transform on a CPU, and on CUDA only for some sizes.
"""

import math

from modelkiln_service import code
from modelkiln_service.formulas.functions import checks
from modelkiln_service.formulas.functions.creation import new_tensor
from modelkiln_service.formulas.functions.declaration import Api, CallSite, Family
from modelkiln_service.formulas.functions.kinds import (
    Dtype,
    FixedFloat,
    Flag,
    Int,
    Length,
    OptionalTensor,
    Tensor,
    Text,
)
from modelkiln_service.formulas.terms import DEVICE, MODEL_DTYPE
from modelkiln_service.shapes import TensorType
from modelkiln_service.shapes.rules import padding

FAMILY = Family("Spectra")

_RFFT = code.helper(
    "_rfft",
    """
    def _rfft(x: torch.Tensor, n: int | None, dim: int, norm: str | None) -> torch.Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return torch.view_as_real(torch.fft.rfft(wide, n, dim, norm)).to(x.dtype)
    """,
)
_IRFFT = code.helper(
    "_irfft",
    """
    def _irfft(spectrum: torch.Tensor, n: int | None, dim: int, norm: str | None) -> torch.Tensor:
        real, imaginary = spectrum.to(torch.promote_types(spectrum.dtype, torch.float32)).unbind(-1)
        return torch.fft.irfft(torch.complex(real, imaginary), n, dim, norm).to(spectrum.dtype)
    """,
)
_FFT = code.helper(
    "_fft",
    """
    def _fft(spectrum: torch.Tensor, n: int | None, dim: int, norm: str | None, inverse: bool) -> torch.Tensor:
        real, imaginary = spectrum.to(torch.promote_types(spectrum.dtype, torch.float32)).unbind(-1)
        z = torch.complex(real, imaginary)
        result = torch.fft.ifft(z, n, dim, norm) if inverse else torch.fft.fft(z, n, dim, norm)
        return torch.view_as_real(result).to(spectrum.dtype)
    """,
)
_COMPLEX_MUL = code.helper(
    "_complex_mul",
    """
    def _complex_mul(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        a, b, c, d = x[..., :1], x[..., 1:], y[..., :1], y[..., 1:]
        return torch.cat([a * c - b * d, a * d + b * c], -1)
    """,
)
_STFT = code.helper(
    "_stft",
    '''
    def _stft(
        x: torch.Tensor,
        n_fft: int,
        hop_length: int,
        win_length: int,
        window: torch.Tensor | None,
        center: bool,
        pad_mode: str,
        normalized: bool,
        onesided: bool,
    ) -> torch.Tensor:
        """From [..., samples] to [..., frequencies, frames, 2]."""
        rows = x.reshape(-1, x.size(-1)).to(torch.promote_types(x.dtype, torch.float32))
        taper = rows.new_ones([win_length]) if window is None else window.to(rows.dtype)
        spectra = torch.stft(rows, n_fft, hop_length, win_length, taper, center, pad_mode, normalized, onesided, True)
        return torch.view_as_real(spectra).reshape(list(x.shape[:-1]) + list(spectra.shape[1:]) + [2]).to(x.dtype)
    ''',
)
_MAGNITUDE = code.helper(
    "_magnitude",
    '''
    def _magnitude(spectrum: torch.Tensor, power: float) -> torch.Tensor:
        """`abs(z) ** power`, with a gradient of zero where z is zero."""
        real, imaginary = spectrum.to(torch.promote_types(spectrum.dtype, torch.float32)).unbind(-1)
        if power == 2.0:
            return (real.square() + imaginary.square()).to(spectrum.dtype)
        silent = (real == 0) & (imaginary == 0)
        length = torch.hypot(real.masked_fill(silent, 1.0), imaginary)
        return length.pow(power).masked_fill(silent, 0.0).to(spectrum.dtype)
    ''',
)


def _complex(call: CallSite, spectrum: TensorType) -> TensorType:
    """The type of a spectrum's complex numbers: all its axes but the last."""
    if not spectrum.shape or not call.constraints.equal(checks.floating(spectrum).shape[-1], 2):
        message = f"wants a spectrum, with a last axis of 2, and has {spectrum}"
        raise checks.shape_error(message, "join real and imaginary parts with stack([real, imaginary], -1)")
    return spectrum.with_shape(spectrum.shape[:-1])


def _transformed_axis(call: CallSite, tensor: TensorType, dim: int, norm: str | None) -> int:
    checks.one_of("backward" if norm is None else norm, "norm", ("backward", "ortho", "forward"))
    checks.not_empty(call, tensor)
    return checks.axis_of(call, tensor, dim)


@FAMILY.declare(Api.CUSTOM)
def rfft(call: CallSite, input: Tensor, n: Length | None = None, dim: Int = -1, norm: Text | None = None) -> TensorType:
    axis = _transformed_axis(call, checks.floating(input), dim, norm)
    length = input.shape[axis] if n is None else n
    checks.at_least(call, length, 1, "n")
    call.write("transform(input, n=n, dim=dim, norm=norm)", transform=_RFFT)
    return input.with_shape((*checks.resized(input, axis, length // 2 + 1).shape, 2))


@FAMILY.declare(Api.CUSTOM)
def irfft(
    call: CallSite, input: Tensor, n: Length | None = None, dim: Int = -1, norm: Text | None = None
) -> TensorType:
    bins = _complex(call, input)
    axis = _transformed_axis(call, bins, dim, norm)
    length = 2 * (bins.shape[axis] - 1) if n is None else n
    checks.at_least(call, length, 1, "the length of the signal")
    call.write("transform(input, n=n, dim=dim, norm=norm)", transform=_IRFFT)
    return checks.resized(bins, axis, length)


@FAMILY.declare(Api.CUSTOM, "fft", "ifft")
def fft(call: CallSite, input: Tensor, n: Length | None = None, dim: Int = -1, norm: Text | None = None) -> TensorType:
    bins = _complex(call, input)
    axis = _transformed_axis(call, bins, dim, norm)
    length = bins.shape[axis] if n is None else n
    checks.at_least(call, length, 1, "n")
    call.write(
        "transform(input, n=n, dim=dim, norm=norm, inverse=inverse)", transform=_FFT, inverse=call.name == "ifft"
    )
    return input.with_shape((*checks.resized(bins, axis, length).shape, 2))


@FAMILY.declare(Api.CUSTOM)
def complex_mul(call: CallSite, input: Tensor, other: Tensor) -> TensorType:
    shape = checks.broadcast(call, _complex(call, input), _complex(call, other))
    call.write_call(_COMPLEX_MUL)
    return TensorType((*shape, 2), checks.promoted(input, other))


@FAMILY.declare(Api.CUSTOM)
def stft(
    call: CallSite,
    input: Tensor,
    n_fft: Int,
    hop_length: Int | None = None,
    win_length: Int | None = None,
    window: OptionalTensor | None = None,
    center: Flag = True,
    pad_mode: Text = "reflect",
    normalized: Flag = False,
    onesided: Flag | None = None,
    return_complex: Flag | None = None,
) -> TensorType:
    if return_complex:
        hint = "leave it out: the result has a last axis of 2, and magnitude(...) takes the place of abs"
        raise checks.invalid("has return_complex, and formulas have no complex dtype", hint)
    checks.one_of(pad_mode, "pad_mode", padding.MODES)
    checks.has_rank(checks.floating(input), "a signal", 1)
    checks.not_empty(call, input)
    hop, taps = n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length
    for what, value in (("n_fft", n_fft), ("hop_length, which is by default n_fft // 4,", hop), ("win_length", taps)):
        checks.at_least(call, value, 1, what)
    checks.at_least(call, n_fft, taps, "n_fft, which must hold the window,")
    if window is not None:
        checks.same_shape(call, checks.floating(window).shape, (taps,), "a window, of win_length or else n_fft,")
    margin, samples = n_fft // 2 if center else 0, input.shape[-1]
    copied = {"reflect": margin + 1, "circular": margin}.get(pad_mode, 0)
    checks.at_least(call, samples, max(copied, n_fft - 2 * margin), "the number of samples")
    call.follows_model = input.follows(call.checker.dtype)
    template = (
        "transform(input, n_fft=n_fft, hop_length=hop, win_length=taps, window=window, center=center, "
        "pad_mode=pad_mode, normalized=normalized, onesided=onesided)"
    )
    call.write(template, transform=_STFT, hop=hop, taps=taps, onesided=onesided is not False)
    frames = (samples + 2 * margin - n_fft) // hop + 1
    return input.with_shape((*input.shape[:-1], n_fft if onesided is False else n_fft // 2 + 1, frames, 2))


@FAMILY.declare(Api.CUSTOM)
def magnitude(call: CallSite, spectrum: Tensor, power: FixedFloat = 1.0) -> TensorType:
    if not 0 < power < math.inf:
        raise checks.invalid(f"has power {power}, which should be finite and above 0")
    call.write("measure(spectrum, power=power)", measure=_MAGNITUDE)
    return _complex(call, spectrum)


@FAMILY.declare(Api.TORCH, "hann_window", "hamming_window")
def window(call: CallSite, window_length: Length, periodic: Flag = True, *, dtype: Dtype | None = None) -> TensorType:
    result = checks.floating(new_tensor(call, [window_length], dtype))
    if call.follows_model or result.dtype.size_bytes == 2:
        call.write(
            "make(window_length, periodic, dtype=torch.promote_types(own, torch.float32), device=device).to(own)",
            make=code.attribute(code.name("torch"), call.name),
            own=code.name(MODEL_DTYPE) if call.follows_model else dtype,
            device=code.name(DEVICE),
        )
    return result
