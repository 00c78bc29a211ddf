"""The helpers that attention functions put into model.py."""

from modelkiln_service import code

MASKED_CAUSAL_ATTENTION = code.helper(
    "_masked_causal_attention",
    '''
    def _masked_causal_attention(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        dropout_p: float,
        is_causal: bool,
        scale: float | None,
        enable_gqa: bool,
    ) -> torch.Tensor:
        """torch takes a mask or is_causal, and not both. Without a mask, this keeps its faster causal kernels."""
        if is_causal and mask is not None:
            causal = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool, device=query.device).tril()
            mask = mask & causal if mask.dtype == torch.bool else mask.masked_fill(~causal, float("-inf"))
        return F.scaled_dot_product_attention(
            query, key, value, mask, dropout_p, is_causal and mask is None, scale=scale, enable_gqa=enable_gqa
        )
    ''',
)

ATTENTION = code.helper(
    "_attention",
    '''
    def _attention(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: torch.Tensor | None = None,
        documents: torch.Tensor | None = None,
        past_key: torch.Tensor | None = None,
        past_value: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Attention over [batch, heads, length, width], in which the last query is at the last key's position."""
        keys, values, queries, length = [key], [value], query.size(2), key.size(2)
        if past_key is not None and past_value is not None:
            keys, values, length = [past_key, key], [past_value, value], past_key.size(2) + length
        elif past_key is not None or past_value is not None:
            raise ValueError("attention needs both past_key and past_value, or neither")
        is_fused = softcap is None and sinks is None
        if len(keys) > 1 and is_fused and query.dtype in [torch.bfloat16, torch.float16]:
            keys, values = [torch.cat(keys, 2)], [torch.cat(values, 2)]  # The fused kernel keeps scores in float32.
        first = length - queries
        rules = (window, documents, softcap, sinks, scale, dropout_p)
        if not torch.jit.is_scripting():
            # A recorded graph must hold at every length, so it makes no choice by one.
            if torch.jit.is_tracing() or torch.compiler.is_exporting():
                return _attend(query, keys, values, attn_mask, first, 0, length, is_causal, *rules)
        if past_key is not None and past_key.size(1) != key.size(1):  # One head would broadcast.
            raise ValueError(f"attention has {key.size(1)} key heads, and a past_key with {past_key.size(1)}")
        if documents is not None and documents.size(1) != length:
            raise ValueError(f"attention has {length} keys, and documents for {documents.size(1)}")
        is_causal = is_causal and queries > 1  # The last query sees every key.
        # A few queries read the cache where it lies. For more, the fused kernel is worth a copy.
        if len(keys) > 1 and queries > 16:
            keys, values = [torch.cat(keys, 2)], [torch.cat(values, 2)]
        if len(keys) == 1 and is_fused:
            is_square = is_causal and first == 0 and attn_mask is None
            if documents is None and (window is None or window >= length) and (is_square or not is_causal):
                is_grouped = query.size(1) != key.size(1)
                return F.scaled_dot_product_attention(
                    query, keys[0], values[0], attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=is_grouped
                )
            if not query.is_cpu:  # There, the fused kernel that takes a mask takes no grouped heads.
                group = query.size(1) // key.size(1)
                keys, values = [keys[0].repeat_interleave(group, 1)], [values[0].repeat_interleave(group, 1)]
        if attn_mask is not None:
            attn_mask = attn_mask.expand(list(attn_mask.shape[:-2]) + [queries, length])
        # Each block of queries meets only the keys that one of them can see.
        results, start = [], 0
        for block in query.split(max(256, queries // 64), 2):
            end = start + block.size(2)
            low, high = 0, first + end if is_causal else length
            if window is not None:
                low, high = max(first + start - window + 1, 0), min(first + end + window - 1, high)
            mask = None if attn_mask is None else attn_mask[..., start:end, low:high]
            near_keys, near_values = _between(keys, low, high), _between(values, low, high)
            results.append(_attend(block, near_keys, near_values, mask, first + start, low, high, is_causal, *rules))
            start = end
        return results[0] if len(results) == 1 else torch.cat(results, 2)


    def _between(parts: list[torch.Tensor], low: int, high: int) -> list[torch.Tensor]:
        """Views of the positions from `low` to `high`, of parts that follow one another."""
        views = []
        for part in parts:
            views.append(part[:, :, low:high])
            low, high = max(low - part.size(2), 0), max(high - part.size(2), 0)
        return views


    def _attend(
        query: torch.Tensor,
        keys: list[torch.Tensor],
        values: list[torch.Tensor],
        mask: torch.Tensor | None,
        first: int,
        low: int,
        high: int,
        is_causal: bool,
        window: int | None,
        documents: torch.Tensor | None,
        softcap: float | None,
        sinks: torch.Tensor | None,
        scale: float | None,
        dropout_p: float,
    ) -> torch.Tensor:
        """Attention of the queries from position `first` on, to the keys from `low` to `high`."""
        batch, heads, queries, width = query.shape
        rows = torch.arange(queries, device=query.device)[:, None] + first
        columns = torch.arange(low, high, device=query.device)[None]
        conditions = [rows >= columns] if is_causal else []
        if window is not None:
            conditions.append((columns > rows - window) & (columns < rows + window))
        if documents is not None:
            conditions.append((documents[:, rows] == documents[:, columns])[:, None])
        for visible in conditions:
            if mask is None:
                mask = visible
            else:
                mask = mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, float("-inf"))
        groups = keys[0].size(1)
        if len(keys) == 1 and softcap is None and sinks is None:
            return F.scaled_dot_product_attention(
                query, keys[0], values[0], mask, dropout_p, scale=scale, enable_gqa=bool(heads != groups)
            )
        # The heads that share a key go side by side, so that no key is repeated.
        grouped = (query * (width**-0.5 if scale is None else scale)).reshape(batch, groups, -1, width)
        scores = torch.cat([grouped @ key.transpose(2, 3) for key in keys], 3).reshape(batch, heads, queries, -1)
        scores = scores if scores.dtype == torch.float64 else scores.float()
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if mask is not None:
            scores = torch.where(mask, scores, float("-inf")) if mask.dtype == torch.bool else scores + mask
        sizes = [key.size(2) for key in keys]
        if sinks is not None or mask is not None:
            # A sink is a score with no value. One is also given to a query that sees no key, which then gives zeros.
            if sinks is None:
                highest = scores.detach().amax(3, keepdim=True)
                sink = torch.zeros_like(highest).masked_fill(highest > float("-inf"), float("-inf"))
            else:
                sink = sinks.to(scores.dtype)[:, None, None]
            scores, sizes = torch.cat([scores, sink.expand(batch, heads, queries, 1)], 3), sizes + [1]
        weights = scores.softmax(3).to(query.dtype)
        weights = F.dropout(weights, dropout_p) if dropout_p > 0 else weights
        shares = weights.reshape(batch, groups, -1, weights.size(3)).split(sizes, 3)
        result = shares[0] @ values[0]
        if len(values) > 1:
            result = result + shares[1] @ values[1]
        return result.reshape(batch, heads, queries, -1)
    ''',
)
