"""The helpers that Mamba-2's scan and the gated delta rule put into model.py.

Both decay a matrix for each head, add `outer(value, key)` to it, and read it with a query. Within a chunk that is
masked attention, so only the state passes from one chunk to the next, and time and memory are linear in the length.
The delta rule differs in one way: from each value it first subtracts what the state already holds for the key.
"""

from modelkiln_service import code

_MATMUL = code.helper(
    "_uncast_matmul",
    '''
    def _uncast_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """a @ b for equal batch axes, in their own dtype even under autocast."""
        if not torch.jit.is_scripting():
            if a.is_meta or not torch.is_autocast_enabled(a.device.type):
                return a @ b
        # TorchScript cannot turn its caller's autocast off, but autocast leaves an operation in place alone.
        left, right = a.flatten(0, -3), b.flatten(0, -3)
        product = left.new_empty([left.size(0), left.size(1), right.size(2)]).baddbmm_(left, right, beta=0)
        return product.unflatten(0, a.shape[:-2])
    ''',
)

_IN_CHUNKS = code.helper(
    "_in_chunks",
    '''
    def _in_chunks(x: torch.Tensor, chunk_size: int) -> torch.Tensor:
        """[batch, length, ...] as [chunks, batch, ..., steps]. Zeros fill the last chunk, unless it is the only one."""
        length = x.size(1)
        # Counted by comparisons, so that torch.compile takes it for a constant, and not for a formula in the length.
        chunks = 1
        while chunks * chunk_size < length:
            chunks += 1
        steps = length if chunks == 1 else chunk_size
        if chunks * steps != length:
            x = F.pad(x, [0, 0] * (x.dim() - 2) + [0, chunks * steps - length])
        return x.unflatten(1, [chunks, steps]).movedim([1, 2], [0, -1])
    ''',
)

_DECAY = code.helper(
    "_decay",
    '''
    def _decay(logs: torch.Tensor) -> torch.Tensor:
        """exp, flushed to zero where a product with it may be subnormal, which many CPUs compute slowly."""
        return F.threshold(logs, -354.0 if logs.dtype == torch.float64 else -44.0, float("-inf")).exp()
    ''',
)

_INVERSE = code.helper(
    "_unitriangular_inverse",
    '''
    def _unitriangular_inverse(upper: torch.Tensor) -> torch.Tensor:
        """The inverse of I + triu(upper, 1)."""
        identity = torch.eye(upper.size(-1), dtype=upper.dtype, device=upper.device)
        return torch.linalg.solve_triangular(upper, identity, upper=True, left=False, unitriangular=True)
    ''',
)

_SCAN_CHUNKS = code.helper(
    "_scan_chunks",
    '''
    def _scan_chunks(state: torch.Tensor, terms: list[torch.Tensor], length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Carries the state through the chunks of `_chunked_recurrence`'s terms."""
        # Indexing the tensors themselves would cost backward a whole tensor for each chunk.
        chunks = [term.unbind() for term in terms]
        outputs = []
        for index in range(len(chunks[0])):
            state, output = _chunk_step(state, [each[index] for each in chunks])
            outputs.append(output)
        outputs[-1] = outputs[-1][:, : length - (len(outputs) - 1) * outputs[0].size(1)]
        return torch.cat(outputs, 1), state


    def _chunk_step(state: torch.Tensor, terms: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The state after one chunk, and the chunk's output. Each key head's value heads share its products."""
        q, k, v, weights, from_start, to_end = terms[:6]
        v, grouped = v.contiguous(), state.flatten(2, 3)
        if len(terms) > 6:
            held = _uncast_matmul(grouped, k).view_as(v)
            v = _uncast_matmul(torch.addcmul(v, held, from_start, value=-1), terms[6])
        output = torch.addcmul(_uncast_matmul(v, weights), _uncast_matmul(grouped, q).view_as(v), from_start)
        written = _uncast_matmul((v * to_end).flatten(2, 3), k.mT).view_as(state)
        return torch.addcmul(written, state, from_start[..., -1:]), output.flatten(1, 2).movedim(-1, 1)
    ''',
    _MATMUL,
)

_CHUNKED_RECURRENCE = code.helper(
    "_chunked_recurrence",
    '''
    def _chunked_recurrence(
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        g: torch.Tensor,
        beta: torch.Tensor | None,
        state: torch.Tensor | None,
        seq_idx: torch.Tensor | None,
        chunk_size: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """At each step, state = exp(g) * state + outer(v, k), and the output is state @ q.

        With beta, v is replaced by beta * (v - exp(g) * state @ k). The state is [batch, heads, v's width, k's width].
        """
        length, heads = v.size(1), [k.size(2), v.size(2) // k.size(2)]
        if state is None:
            state = v.new_zeros([v.size(0), v.size(2), v.size(3), k.size(3)])
        if seq_idx is not None:
            starts = seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], 1)
            g = g.masked_fill(starts[..., None], float("-inf"))
        q, k = _in_chunks(q, chunk_size).mT.contiguous().mT, _in_chunks(k, chunk_size).mT.contiguous().mT
        v = _in_chunks(v.unflatten(2, heads), chunk_size)
        g = _in_chunks(g.unflatten(2, heads), chunk_size).contiguous().unsqueeze(-2)
        # From step j to step i at [j, i]. Each is summed by itself: a difference of running sums would cancel.
        decay = _decay(g.expand([-1, -1, -1, -1, g.size(-1), -1]).triu(1).cumsum(-1))
        weights = _uncast_matmul(k.mT, q).triu().unsqueeze(3) * decay
        terms = [q, k, v, weights, _decay(g.cumsum(-1)), decay[..., -1:].mT.contiguous()]
        if beta is not None:
            # What a step writes depends on what the chunk's earlier steps wrote, which is a triangular system.
            rate = _in_chunks(beta.unflatten(2, heads), chunk_size).contiguous().unsqueeze(-2)
            terms.append(_unitriangular_inverse(_uncast_matmul(k.mT, k).unsqueeze(3) * decay * rate) * rate.mT)
        output, final_state = _scan_chunks(state.to(v.dtype).unflatten(1, heads), terms, length)
        return output, final_state.flatten(1, 2)
    ''',
    *(_MATMUL, _IN_CHUNKS, _DECAY, _INVERSE, _SCAN_CHUNKS),
)

MAMBA2_SCAN = code.helper(
    "_mamba2_scan",
    '''
    def _mamba2_scan(
        x: torch.Tensor,
        dt: torch.Tensor,
        A: torch.Tensor,
        B: torch.Tensor,
        C: torch.Tensor,
        D: torch.Tensor | None,
        initial_state: torch.Tensor | None,
        seq_idx: torch.Tensor | None,
        chunk_size: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """At each step, state = exp(dt * A) * state + outer(dt * x, B), and the output is state @ C + D * x."""
        dtype, wide = x.dtype, torch.promote_types(x.dtype, torch.float32)
        x, dt, A, B, C = x.to(wide), dt.to(wide), A.to(wide), B.to(wide), C.to(wide)
        y, state = _chunked_recurrence(C, B, x * dt[..., None], dt * A, None, initial_state, seq_idx, chunk_size)
        if D is not None:
            y = torch.addcmul(y, x, D.to(wide)[:, None])
        return y.to(dtype), state
    ''',
    _CHUNKED_RECURRENCE,
)

GATED_DELTA_RULE = code.helper(
    "_gated_delta_rule",
    '''
    def _gated_delta_rule(
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        g: torch.Tensor,
        beta: torch.Tensor,
        scale: float | None,
        initial_state: torch.Tensor | None,
        seq_idx: torch.Tensor | None,
        use_qk_l2norm: bool,
        chunk_size: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """At each step, state *= exp(g), state += outer(k, beta * (v - k @ state)); the output is scale * q @ state."""
        dtype, wide = v.dtype, torch.promote_types(v.dtype, torch.float32)
        q, k, v, g, beta = q.to(wide), k.to(wide), v.to(wide), g.to(wide), beta.to(wide)
        if use_qk_l2norm:
            q = q * torch.rsqrt((q * q).sum(-1, keepdim=True) + 1e-6)
            k = k * torch.rsqrt((k * k).sum(-1, keepdim=True) + 1e-6)
        q = q * (q.size(-1) ** -0.5 if scale is None else scale)
        state = None if initial_state is None else initial_state.mT
        output, final_state = _chunked_recurrence(q, k, v, g, beta, state, seq_idx, chunk_size)
        return output.to(dtype), final_state.mT
    ''',
    _CHUNKED_RECURRENCE,
)
