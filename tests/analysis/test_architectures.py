"""Architectures that are not presets, as their authors would write them, against the same models in plain torch.

Each reference is given the built module for its layers and weights, and does its own wiring and arithmetic.
"""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from modelkiln import torch_compat
from modelkiln_service.shapes import evaluate
from tests.support import analysed, module_of

FOLDER = Path(__file__).parent / "architectures"


def seq2seq_transformer(model, src, tgt, padding):
    def embed(tokens):
        angles = torch.arange(tokens.size(1))[:, None] / 10000 ** (torch.arange(0, 16, 2) / 16)
        positions = torch.zeros(tokens.size(1), 16)
        positions[:, 0::2], positions[:, 1::2] = angles.sin(), angles.cos()
        return model.head.weight[tokens] * 4 + positions

    memory, x = embed(src), embed(tgt)
    for layer in model.encoder:
        memory = layer.norm1(memory + layer.attn(memory, memory, memory, key_padding_mask=padding)[0])
        memory = layer.norm2(memory + layer.ff.down(layer.ff.up(memory).relu()))
    future = torch.nn.Transformer.generate_square_subsequent_mask(tgt.size(1))
    for layer in model.decoder:
        x = layer.norm1(x + layer.attn(x, x, x, attn_mask=future)[0])
        x = layer.norm2(x + layer.cross(x, memory, memory, key_padding_mask=padding)[0])
    return model.head(x)


def dit(model, image, time, label):
    angles = time[:, None] / 10000 ** (torch.arange(8) / 8)
    condition = model.t_mlp(torch.cat([angles.cos(), angles.sin()], 1)) + model.y_embed(label)
    grid = model.embed(image)
    x = grid.flatten(2).mT
    for block in model.blocks:
        shift, scale, gate, *_ = block.ada(F.silu(condition))[:, None].split(16, -1)
        mixed = block.qkv(F.layer_norm(x, [16], eps=1e-6) * (1 + scale) + shift)
        q, k, v = (part.unflatten(-1, (2, 8)).transpose(1, 2) for part in mixed.chunk(3, -1))
        x = x + gate * block.proj(((q @ k.mT / math.sqrt(8)).softmax(-1) @ v).transpose(1, 2).flatten(2))
    patches = model.final(x).unflatten(-1, (4, 4)).mT.flatten(2).mT
    return F.pixel_shuffle(patches.unflatten(-1, grid.shape[2:]), 2)


def swin(model, image):
    def attend(block, x, shift):
        """Over all pairs of places, with those masked that do not share a window once the image is shifted."""
        _, height, width, channels = x.shape
        rows, columns = (each.flatten() for each in torch.meshgrid(*map(torch.arange, (height, width)), indexing="ij"))
        windows = torch.stack([(rows - shift) // 4, (columns - shift) // 4], 1)
        apart = (windows[:, None] != windows[None]).any(-1)
        offsets = (rows[:, None] - rows + 3) * 7 + columns[:, None] - columns + 3
        bias = block.table[offsets.masked_fill(apart, 0)].masked_fill(apart[..., None], -math.inf).permute(2, 0, 1)
        q, k, v = block.qkv(block.norm(x).flatten(1, 2)).unflatten(-1, (3, 2, channels // 2)).permute(2, 0, 3, 1, 4)
        return x + block.proj(F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)).view_as(x)

    x = model.embed(image).permute(0, 2, 3, 1)
    x = attend(model.s1[1], attend(model.s1[0], x, 0), 2)
    x = model.merge.reduce(torch.cat([x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)], -1))
    return attend(model.s2[1], attend(model.s2[0], x, 0), 2).mean((1, 2))


def wavenet(model, audio, condition):
    x, total = model.stem(audio), 0
    for depth, layer in enumerate(model.layers):
        given = torch.zeros(len(x), 4, x.size(2)) if condition is None else condition
        signal, gate = (layer.conv(F.pad(x, (2**depth, 0))) + layer.film(given)).chunk(2, 1)
        gated = signal.tanh() * gate.sigmoid()
        x, total = x + layer.res(gated), total + layer.skip(gated)
    return total


def gemma(model, tokens):
    def rotated(x):
        turns = torch.polar(torch.ones(1), torch.arange(x.size(-2))[:, None] * torch.tensor([1, 0.01]))
        pairs = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([pairs.real, pairs.imag], -1)

    x, past = model.embed(tokens) * 4, torch.ones(tokens.size(1), tokens.size(1), dtype=torch.bool).tril()
    for layer, visible in zip(model.layers, [past.triu(-2), past], strict=True):
        normed = F.rms_norm(x, [16], 1 + layer.n.weight, 1e-6)
        q = layer.q(normed).unflatten(-1, (4, 4)).transpose(1, 2)
        k, v = (
            each.unflatten(-1, (2, 4)).transpose(1, 2)[:, [0, 0, 1, 1]] for each in layer.kv_proj(normed).chunk(2, -1)
        )
        scores = 50 * torch.tanh(rotated(q) @ rotated(k).mT / 100)
        x = x + (scores.where(visible, -math.inf).softmax(-1) @ v).transpose(1, 2).flatten(2)
    return 30 * torch.tanh(x @ model.embed.weight.T / 30)


def moe(model, x):
    results, load = [], torch.zeros(4)
    for token in x.flatten(0, 1):
        scores, chosen = model.router(token).topk(2)
        results.append(sum(gate * model.experts[n](token) for gate, n in zip(scores.softmax(0), chosen, strict=True)))
        load[chosen] += 1
    return torch.stack(results).view_as(x), 4 * model.router(x).softmax(-1).mean((0, 1)) @ (load / load.sum())


def siamese(model, first, second):
    left, right = (model.left.bn(model.left.conv(image)).mean((2, 3)) for image in (first, second))
    return model.scale.exp() * F.cosine_similarity(left[:, None], right[None], -1)


def ode(model, start):
    def field(y, time):
        return model.path[0].k1.fc(F.pad(y, (0, 1), value=time)).tanh()

    path = [start]
    for step in range(3):
        middle = path[-1] + field(path[-1], step / 3) / 6
        path.append(path[-1] + field(middle, (step + 0.5) / 3) / 3)
    return torch.stack(path, 1)


def gru_seq2seq(model, src, tgt):
    memory, ends = model.enc(model.e1(src))
    states, last = model.dec(model.e1(tgt), ends.transpose(0, 1).flatten(1)[None])
    weights = (states @ memory.mT).masked_fill(src[:, None] == 0, -1e9).softmax(-1)
    return model.out(torch.cat([states, weights @ memory], -1)), last


def drawn(tensor, sizes):
    shape = [evaluate(size, sizes) for size in tensor.shape]
    if tensor.dtype == "bool":
        return (torch.arange(shape[-1]) > 2).expand(shape)
    return torch.randn(shape) if tensor.dtype.is_floating else torch.randint(9, shape)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.yaml")), ids=lambda path: path.stem)
def test_an_architecture_gives_the_values_and_gradients_of_plain_torch(path):
    analysis = analysed(path)
    assert analysis.diagnostics == ()
    plan, reference = analysis.plan, globals()[path.stem]
    torch.manual_seed(0)
    model = module_of(plan).eval()
    weights = list(model.parameters())
    for weight in weights:
        torch.nn.init.normal_(weight, std=0.3)
    scripted = torch_compat.script(model)
    for least in (1, 5):
        sizes = {name: next(domain.upward_from(least)) for name, domain in plan.constraints.domains.items()}
        sizes = sizes if least == 1 else plan.constraints.example(sizes)
        inputs = [None if each.optional and least == 1 else drawn(each, sizes) for each in plan.inputs.values()]
        expected, actual = reference(model, *inputs), model(*inputs)
        torch.testing.assert_close((actual, scripted(*inputs)), (expected, expected), atol=1e-4, rtol=1e-4)
        losses = (
            sum(part.square().mean() for part in each) if isinstance(each, tuple) else each.square().mean()
            for each in (actual, expected)
        )
        ours, theirs = (torch.autograd.grad(loss, weights, materialize_grads=True) for loss in losses)
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
