"""Rewrites of the layers and losses of torch.nn.functional, and of the operators under them."""

from modelkiln_service.capture.rewrites.matching import Arguments, Rewrite, Template

_DROPOUTS = "F.dropout F.dropout1d F.dropout2d F.dropout3d"
_BATCH_NORM = (
    "batch_norm(input, running_mean, running_var, weight, bias, training=training, momentum=momentum, eps=eps,"
    " num_batches_tracked=num_batches_tracked)"
)
_HUBER = "where(abs(input - target) < beta, square(input - target) / (2 * beta), abs(input - target) - beta / 2)"
_NORMALIZE = "input, p=2.0, dim=1, eps=1e-12"
_POOL = "input, kernel_size, stride=None, padding=0"
_LEGACY = "size_average=None, reduce=None"


def _implicit_softmax(a: Arguments) -> str:
    return f"{a.name}(input, dim={0 if a.input.rank in (0, 1, 3) else 1})"


def _reduced(losses: str) -> Template:
    return lambda a: {"none": losses, "mean": f"mean({losses})", "sum": f"sum({losses})"}[a.reduction]


REWRITES = (
    # torch takes three axes for a batch of sequences.
    Rewrite(
        "F.dropout2d",
        "input, p=0.5, training=True",
        "dropout1d(input, p, training=training)",
        when=lambda a: a.input.rank == 3,
    ),
    Rewrite(
        "F.smooth_l1_loss",
        f"input, target, {_LEGACY}, reduction: ... = 'mean', beta=1.0",
        _reduced(_HUBER),
        when=lambda a: a.beta > 0,
    ),
    Rewrite(
        _DROPOUTS, "input, p: ... = 0.5, training: ... = True", "input", when=lambda a: a.p == 0 or a.training is False
    ),
    Rewrite(_DROPOUTS, "input, p=0.5, training=True", lambda a: f"{a.name}(input, p, training=training)"),
    Rewrite("torch.dropout", "input, p, train", "dropout(input, p, training=train)"),
    Rewrite("_grouped_mm grouped_mm", "a, b, offs, bias=None, out_dtype=None", "grouped_mm(a, b, offs, bias)"),
    Rewrite(
        "F.cross_entropy",
        "input, target, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction='mean',"
        " label_smoothing=0.0",
        "cross_entropy(input, target, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing)",
    ),
    Rewrite(
        "F.nll_loss",
        "input, target, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction='mean'",
        "nll_loss(input, target, ignore_index=ignore_index, reduction=reduction)",
    ),
    Rewrite("softmax log_softmax softmin", "input, dim=None", _implicit_softmax),
    Rewrite(
        "gumbel_softmax",
        "logits, tau=1, hard=False, eps: ... = 0, dim=-1",
        "gumbel_softmax(logits, tau=tau, hard=hard, dim=dim)",
    ),
    Rewrite("normalize", _NORMALIZE, "normalize(input, p=p, dim=dim, eps=eps)"),
    Rewrite("normalize", _NORMALIZE, "input / clamp(norm(input, p, dim, True), min=eps)"),
    Rewrite("pairwise_distance", "x1, x2, p=2.0, eps=1e-6, keepdim=False", "norm(x1 - x2 + eps, p, -1, keepdim)"),
    Rewrite(
        "bilinear",
        "input1, input2, weight, bias=None",
        "einsum('...i,oij,...j->...o', input1, weight, input2)",
        "einsum('...i,oij,...j->...o', input1, weight, input2) + bias",
    ),
    Rewrite("channel_shuffle", "input, groups", "flatten(transpose(unflatten(input, 1, [groups, -1]), 1, 2), 1, 2)"),
    Rewrite("constant_pad_nd", "input, pad, value=0", "pad(input, pad)", "pad(input, pad, value=value)"),
    Rewrite("pad", "input, pad, mode='constant', value=0.0", "pad(input, pad, mode=mode)"),
    Rewrite(
        "F.embedding",
        "input, weight, padding_idx=None, max_norm=None, norm_type: ... = 2, scale_grad_by_freq=False, sparse=False",
        "embedding(input, weight, padding_idx=padding_idx)",
    ),
    Rewrite(
        "torch.embedding",
        "weight, indices, padding_idx=-1, scale_grad_by_freq=False, sparse=False",
        lambda a: (
            "embedding(indices, weight)"
            if a.padding_idx == -1
            else "embedding(indices, weight, padding_idx=padding_idx)"
        ),
        when=lambda a: a.padding_idx >= -1,
    ),
    Rewrite(
        "layer_norm",
        "input, normalized_shape, weight=None, bias=None, eps=1e-5, cudnn_enable: ... = True",
        "layer_norm(input, normalized_shape, weight, bias, eps=eps)",
    ),
    Rewrite(
        "group_norm",
        "input, num_groups, weight=None, bias=None, eps=1e-5, cudnn_enabled: ... = True",
        "group_norm(input, num_groups, weight, bias, eps=eps)",
    ),
    Rewrite(
        "F.batch_norm",
        "input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1,"
        " eps=1e-5, *, num_batches_tracked=None",
        _BATCH_NORM,
    ),
    Rewrite(
        "torch.batch_norm",
        "input, weight, bias, running_mean, running_var, training, momentum, eps,"
        " cudnn_enabled: ... = True, *, num_batches_tracked=None",
        _BATCH_NORM,
    ),
    Rewrite(
        "F.instance_norm",
        "input, running_mean=None, running_var=None, weight=None, bias=None, use_input_stats=True,"
        " momentum: ... = 0.1, eps=1e-5",
        "instance_norm(input, weight=weight, bias=bias, eps=eps)",
    ),
    Rewrite(
        "torch.instance_norm",
        "input, weight, bias, running_mean, running_var, use_input_stats, momentum, eps, cudnn_enabled: ... = True",
        "instance_norm(input, weight=weight, bias=bias, eps=eps)",
        when=lambda a: a.running_mean is None and a.running_var is None and a.use_input_stats is True,
    ),
    # Unlike F's, it gives indices too.
    Rewrite("torch.adaptive_max_pool1d", "input, output_size"),
    Rewrite("_weight_norm", "v, g, dim=0", "weight_norm(v, g, dim)"),
    Rewrite(
        "avg_pool1d avg_pool2d avg_pool3d",
        f"{_POOL}, ceil_mode=False, count_include_pad=True, divisor_override=None",
        lambda a: (
            f"{a.name}(input, kernel_size, stride=stride, padding=padding, ceil_mode=ceil_mode,"
            " count_include_pad=count_include_pad)"
        ),
    ),
    Rewrite(
        "F.unfold",
        "input, kernel_size, dilation=1, padding=0, stride=1",
        "im2col(input, kernel_size, dilation=dilation, padding=padding, stride=stride)",
    ),
    Rewrite(
        "F.scaled_dot_product_attention torch.scaled_dot_product_attention",
        "query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False",
        "scaled_dot_product_attention(query, key, value, attn_mask, dropout_p=dropout_p,"
        " is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)",
    ),
    Rewrite(
        "F.mse_loss",
        f"input, target, {_LEGACY}, reduction: ... = 'mean', weight=None",
        _reduced("square(input - target)"),
    ),
    Rewrite(
        "F.l1_loss", f"input, target, {_LEGACY}, reduction: ... = 'mean', weight=None", _reduced("abs(input - target)")
    ),
    Rewrite(
        "F.binary_cross_entropy_with_logits",
        f"input, target, weight=None, {_LEGACY}, reduction: ... = 'mean', pos_weight=None",
        _reduced("(1 - target) * input - logsigmoid(input)"),
    ),
)
