"""Helpers in generated source that make torch's attention layers causal, unfused and scriptable."""

from modelkiln_service import code
from modelkiln_service.code import Expr

CAUSAL_MASK = code.helper(
    "_causal_mask",
    '''
    def _causal_mask(
        query: torch.Tensor, key: torch.Tensor, axis: int, mask: torch.Tensor | None = None, additive: bool = False
    ) -> torch.Tensor:
        """Hides from each position those after it, as well as whatever `mask` hides."""
        future = torch.ones(query.size(axis), key.size(axis), dtype=torch.bool, device=query.device).triu(1)
        if mask is None:
            mask = torch.zeros_like(future, dtype=query.dtype if additive else torch.bool)
        return mask | future if mask.dtype == torch.bool else mask.masked_fill(future, float("-inf"))
    ''',
)

WITH_WEIGHTS = code.helper(
    "_with_weights",
    """
    def _with_weights(result: tuple[torch.Tensor, torch.Tensor | None]) -> tuple[torch.Tensor, torch.Tensor]:
        attended, weights = result
        assert weights is not None
        return attended, weights
    """,
)

_UNFUSED = code.helper(
    "_unfused",
    '''
    class _UnfusedAttention(nn.MultiheadAttention):
        def forward(
            self,
            query: torch.Tensor,
            key: torch.Tensor,
            value: torch.Tensor,
            key_padding_mask: torch.Tensor | None = None,
            need_weights: bool = True,
            attn_mask: torch.Tensor | None = None,
            average_attn_weights: bool = True,
            is_causal: bool = False,
        ) -> tuple[torch.Tensor, torch.Tensor | None]:
            swapped = self.batch_first and query.dim() == 3
            if swapped:
                # One tensor in several roles must stay one, for torch to project it with one product.
                keys = key.transpose(0, 1)
                query = keys if query is key else query.transpose(0, 1)
                value = keys if value is key else value.transpose(0, 1)
                key = keys
            attended, weights = F.multi_head_attention_forward(
                query,
                key,
                value,
                self.embed_dim,
                self.num_heads,
                self.in_proj_weight,
                self.in_proj_bias,
                self.bias_k,
                self.bias_v,
                self.add_zero_attn,
                self.dropout,
                self.out_proj.weight,
                self.out_proj.bias,
                training=self.training,
                key_padding_mask=key_padding_mask,
                need_weights=need_weights,
                attn_mask=attn_mask,
                use_separate_proj_weight=self.in_proj_weight is None,
                q_proj_weight=self.q_proj_weight,
                k_proj_weight=self.k_proj_weight,
                v_proj_weight=self.v_proj_weight,
                average_attn_weights=average_attn_weights,
                is_causal=is_causal,
            )
            return attended.transpose(0, 1) if swapped else attended, weights


    def _unfused(module: nn.Module) -> nn.Module:
        """Turns off torch's fused inference path, which gives NaN or other values for some masks under no_grad."""
        for part in module.modules():
            if isinstance(part, nn.TransformerEncoder):
                part.use_nested_tensor = False
            elif isinstance(part, nn.TransformerEncoderLayer):
                part.activation_relu_or_gelu = 0  # Only the fused path reads this.
            elif type(part) is nn.MultiheadAttention:
                part.__class__ = _UnfusedAttention
        return module
    ''',
)

_UNFUSED_SUBCLASSES = code.helper(
    "_unfused_subclasses",
    '''
    def _unfused_instance(kind: type) -> nn.Module:
        """An empty instance of a subclass of nn.MultiheadAttention, whose `super().forward` is the unfused one."""

        def reduce(self, protocol):
            return _unfused_instance, (kind,), self.__getstate__()

        return object.__new__(type(kind.__name__, (kind, _UnfusedAttention), {"__reduce_ex__": reduce}))


    def _unfused_subclasses(module: nn.Module) -> nn.Module:
        for part in module.modules():
            if isinstance(part, nn.MultiheadAttention) and not isinstance(part, _UnfusedAttention):
                part.__class__ = type(_unfused_instance(type(part)))
        return module
    ''',
)

SCRIPTABLE_WITHOUT_BIASES = code.helper(
    "_scriptable",
    '''
    class _PlainEncoderLayer(nn.TransformerEncoderLayer):
        def forward(
            self,
            src: torch.Tensor,
            src_mask: torch.Tensor | None = None,
            src_key_padding_mask: torch.Tensor | None = None,
            is_causal: bool = False,
        ) -> torch.Tensor:
            if self.norm_first:
                x = src + self._sa_block(self.norm1(src), src_mask, src_key_padding_mask, is_causal)
                return x + self._ff_block(self.norm2(x))
            x = self.norm1(src + self._sa_block(src, src_mask, src_key_padding_mask, is_causal))
            return self.norm2(x + self._ff_block(x))


    class _PlainEncoder(nn.TransformerEncoder):
        def forward(
            self,
            src: torch.Tensor,
            mask: torch.Tensor | None = None,
            src_key_padding_mask: torch.Tensor | None = None,
            is_causal: bool | None = None,
        ) -> torch.Tensor:
            for layer in self.layers:
                src = layer(src, mask, src_key_padding_mask, False if is_causal is None else is_causal)
            return src if self.norm is None else self.norm(src)


    def _scriptable(module: nn.Module) -> nn.Module:
        """Removes the code of the encoders' fused path, which cannot be scripted without biases."""
        plain = {kind.__base__: kind for kind in (_PlainEncoderLayer, _PlainEncoder)}
        for part in module.modules():
            part.__class__ = plain.get(type(part), type(part))
        return module
    ''',
)


def unfused(module: Expr, *, subclasses: bool = False) -> Expr:
    """The module with the same results under no_grad. A plugin's may hold `subclasses` of torch's attention."""
    module = code.call(_UNFUSED, [module])
    return code.call(_UNFUSED_SUBCLASSES, [module]) if subclasses else module
