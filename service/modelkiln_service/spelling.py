"""Spelling suggestions for unknown names.

A suggestion that would compute something else is worse than none. So only a typo, a known synonym or a shortened name
gets one, and a real name is never taken for a typo of another real name.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache, lru_cache
from pathlib import Path

TORCH_NAMES = Path(__file__).with_name("torch_names.txt")
"""Written by scripts/generate-torch-names."""

_OTHER_REAL_NAMES = """
    geglu reglu seglu srelu crelu serlu smelu elish lisht squareplus softmin entmax sparsemax logmeanexp
    mha mla mqa mlp moe gcn sage gat gin gan gqa gru gnn rnn rope vae vqvae vit dit deit unet vnet resnet resnext
    celoss bceloss maeloss msleloss mapeloss rmsnorm reflect replicate circular linear bilinear trilinear
    bicubic nearest fan_in fan_out fan_avg top_p top_k weight_norm weight_norm_dim
"""
"""Established names that torch does not export."""

_SYNONYMS = """
    linear dense fully_connected fc | cat concat concatenate | multiply mul | subtract sub | divide div
    silu swish | sigmoid expit logistic | pow power | unsqueeze expand_dims | to astype cast | lgamma gammaln
    digamma psi | trunc fix | outer ger | remainder mod | scaled_dot_product_attention sdpa
    layer_norm layer_normalization | group_norm group_normalization | multihead_attention multi_head_attention_forward
    l1_loss mae_loss | mse_loss l2_loss | cross_entropy_loss cross_entropy ce_loss | kl_div_loss kl_div
    bce_loss binary_cross_entropy | bce_with_logits_loss binary_cross_entropy_with_logits
    max_pool1d max_pooling1d | max_pool2d max_pooling2d | max_pool3d max_pooling3d
    avg_pool1d average_pooling1d | avg_pool2d average_pooling2d | avg_pool3d average_pooling3d
    conv_transpose1d conv1d_transpose | conv_transpose2d conv2d_transpose | conv_transpose3d conv3d_transpose
    out_features out_channels out_dim output_dim units filters | in_features in_channels in_dim input_dim
    hidden_size hidden_dim | num_heads n_heads nhead heads | num_layers n_layers | num_embeddings vocab_size
    embedding_dim embed_dim | dim axis | eps epsilon | bias use_bias | p rate prob probability
    kaiming_normal he_normal | kaiming_uniform he_uniform | xavier_normal glorot_normal | xavier_uniform glorot_uniform
    normal gaussian | std stddev | reflect reflection | replicate replication edge | circular wrap
    int integer | float number | bool boolean | str string | dict mapping | list array
    params parameters | expr expression | doc description
"""
"""Other names, here or in other frameworks, for one thing. A group ends at a `|` or at the end of its line."""

_SEPARATORS = str.maketrans("", "", "_- ")
_FEW = 16
_LONGEST = 200


def fold(name: str) -> str:
    """Without letter case, width or separators."""
    return _fold(name[: 2 * _LONGEST])  # The cache must not hold a request's vast names.


@lru_cache(maxsize=1024)
def _fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().translate(_SEPARATORS)


def likely_names(name: str, known: Iterable[str]) -> list[str]:
    """The known names that `name` may stand for, all equally likely."""
    if len(name) > _LONGEST:
        return []
    known = list(known)
    if same := same_names(name, known):
        return same
    is_real = name.lower() in _real_names()
    others = [each for each in known if not (is_real and each.lower() in _real_names())]
    # Among many names, a first word says too little: `cosine` is not short for cosine_similarity.
    longer = [each for each in others if each.lower().startswith(f"{name.lower()}_")] if len(known) <= _FEW else []
    return typos(name, others) or longer


def same_names(name: str, known: Collection[str]) -> list[str]:
    """Those that differ in case or separators only; or else its synonyms; or else its 1d, 2d and 3d forms."""
    if name.endswith("_") and name.lower() in _real_names():  # In place, as `zero_` and `bernoulli_`.
        return []
    folded, by_fold = fold(name), [(fold(each), each) for each in known]
    for wanted in ({folded}, _synonyms().get(folded, ()), {f"{folded}{rank}d" for rank in (1, 2, 3)}):
        if found := [each for its_fold, each in by_fold if its_fold in wanted]:
            return [name] if name in found else found
    return []


def typos(name: str, known: Iterable[str]) -> list[str]:
    """The nearest names within one edit, or two of a long name.

    People seldom mistype a first letter, and another number names another thing: `resnet18`, `log2`, `fc3`.
    """
    typed = fold(name)
    if len(typed) < 3:
        return []
    near = [
        (folded, each)
        for each in known
        if (folded := fold(each))[:1] == typed[0] or folded[:2] == typed[1::-1]
        if len(folded) > 2 and _digits(folded) == _digits(typed)
    ]
    found = [each for folded, each in near if _is_within(typed, folded, 1)]
    if found or len(typed) < 10:
        return found
    # Two other letters make another word: min and max.
    return [each for folded, each in near if _is_within(typed, folded, 2) and _letters_apart(typed, folded) <= 3]


def _is_within(one: str, other: str, edits: int) -> bool:
    """Whether so many insertions, deletions, substitutions or swaps of neighbours make one into the other."""
    if one == other or not edits or abs(len(one) - len(other)) > edits:
        return one == other
    start = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
    one, other = one[start:], other[start:]
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    rests += [(one[2:], other[2:])] if one[:2] == other[1::-1] else []
    return any(_is_within(*rest, edits - 1) for rest in rests)


def _letters_apart(one: str, other: str) -> int:
    return ((Counter(one) - Counter(other)) + (Counter(other) - Counter(one))).total()


def _digits(name: str) -> list[str]:
    return sorted(re.findall(r"\d", name))


@cache
def _real_names() -> frozenset[str]:
    return frozenset(f"{TORCH_NAMES.read_text()} {_OTHER_REAL_NAMES}".split())


@cache
def _synonyms() -> dict[str, set[str]]:
    groups = [set(map(fold, group.split())) for group in re.split(r"[|\n]", _SYNONYMS)]
    return {name: group for group in groups for name in group}
