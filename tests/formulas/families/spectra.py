"""Fourier transforms, judged by torch's complex ones."""

import torch

POOLS = {
    "points": ["None", "5", "8", "1", "size(x, -1) + 1", "2 * size(x, 0)", "0"],
    "scaling": ["None", "'ortho'", "'forward'", "'backward'", "'unit'"],
    "frame": ["4", "3", "6", "1", "7", "0"],
    "hop": ["1", "2", "3", "None", "0"],
    "floats": ["", "", ", dtype=float32", ", dtype=float64", ", dtype=bfloat16", ", dtype=int64"],
}

TABLE = {
    "rfft": ["@f(x)", "@f(x, {points}, {dim}, {scaling})", "@f(x, dim=1, norm={scaling})", "@f(x, {points})"],
    "irfft": [
        "@f(stack([x, y], -1))",
        "@f(stack([x, y], -1), {points}, {dim}, {scaling})",
        "@f(rfft(x, dim=1), size(x, 1), 1)",
        "@f(x[..., :2], {points})",
    ],
    "fft ifft": ["@f(stack([x, y], -1))", "@f(stack([x, y], -1), {points}, {dim}, {scaling})", "@f(x[..., :2], dim=0)"],
    "complex_mul": ["@f(stack([x, y], -1), stack([z, x], -1))", "@f(x[..., :2], y[0, ..., -2:])"],
    "stft": [
        "@f(x, {frame}, {hop})",
        "@f(flatten(x, 1), {frame}, {hop}, center={flag}, pad_mode={padding}, normalized={flag}, onesided={flag})",
        "@f(flatten(x), 6, {hop}, 3, hann_window(3, dtype=float32), pad_mode={padding})",
        "@f(transpose(x, 1, -1), 4, window=cos(y[0, 0]), pad_mode='constant')",
        "@f(x, 5, 2, {count}, onesided={flag})",
    ],
    "magnitude": ["@f(stack([x, y], -1))", "@f(rfft(x), {positive})", "@f(relu(x[..., :2]), 2)", "@f(x, {small})"],
    "hann_window hamming_window": ["@f({count}, {flag}{floats})", "@f(size(x, 1), periodic={flag})", "@f(400)"],
}


def _widened(x):
    assert x.is_floating_point()
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _complex(spectrum):
    return torch.view_as_complex(_widened(spectrum).clone(memory_format=torch.contiguous_format))


def rfft(x, *arguments, **options):
    return torch.view_as_real(torch.fft.rfft(_widened(x), *arguments, **options)).to(x.dtype)


def irfft(spectrum, *arguments, **options):
    return torch.fft.irfft(_complex(spectrum), *arguments, **options).to(spectrum.dtype)


def fft(spectrum, *arguments, **options):
    return torch.view_as_real(torch.fft.fft(_complex(spectrum), *arguments, **options)).to(spectrum.dtype)


def ifft(spectrum, *arguments, **options):
    return torch.view_as_real(torch.fft.ifft(_complex(spectrum), *arguments, **options)).to(spectrum.dtype)


def complex_mul(x, y):
    return torch.view_as_real(_complex(x)[None] * _complex(y)[None])[0].to(torch.promote_types(x.dtype, y.dtype))


def stft(x, n_fft, hop_length=None, win_length=None, window=None, **options):
    if x.dim() > 2:
        return torch.stack([stft(each, n_fft, hop_length, win_length, window, **options) for each in x])
    wide = _widened(x)
    window = None if window is None else _widened(window).to(wide.dtype)
    spectrum = torch.stft(wide, n_fft, hop_length, win_length, window, return_complex=True, **options)
    return torch.view_as_real(spectrum).to(x.dtype)


def magnitude(spectrum, power=1.0):
    assert power > 0
    return (_complex(spectrum).abs() ** power).to(spectrum.dtype)


ORACLES = {function.__name__: function for function in (rfft, irfft, fft, ifft, complex_mul, stft, magnitude)}

NEVER_EMPTY = dict.fromkeys(
    ("rfft", "irfft", "fft", "ifft", "stft"), "torch's transforms raise on a tensor with no elements"
)
