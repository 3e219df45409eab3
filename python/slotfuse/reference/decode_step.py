"""Reference for `decode_step`. Its time goes by the number of calls, so it makes few."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.precision import wide_dtype, without_autocast


def decode_step(
    qkv: Tensor,
    route_logits: Tensor,
    eta_logits: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
    slot_keys: Tensor,
    slot_values: Tensor,
    rate_logits: Tensor | None,
    frozen: Tensor | None,
) -> tuple[Tensor, Tensor]:
    wide, groups = wide_dtype(qkv, slot_keys), keys.shape[2]
    heads = qkv.shape[2] - 2 * groups
    parts = _cast(qkv, wide).flatten(1, 2)
    q_and_k, v, q, slot_k, slot_v = parts.split_with_sizes(
        [heads + groups, groups, heads, groups, groups], 1
    )
    with without_autocast(qkv):
        attended = _attend_and_store(q_and_k, v, (cos, sin), positions, keys, values)
        out = torch.cat([attended, _attend(q, slot_keys, slot_values)], 1)

    write = gates = route_logits.softmax(-1, dtype=wide).mul_(_cast(eta_logits, wide).sigmoid())
    if rate_logits is not None:
        write = gates * _cast(rate_logits, wide).sigmoid()
    if frozen is not None:
        write = write.masked_fill(frozen[:, None], 0)
    write = _cast(write, slot_keys.dtype).view(*write.shape, 1, 1)
    slot_keys.lerp_(_cast(slot_k, write.dtype).unsqueeze(1), write)
    slot_values.lerp_(_cast(slot_v, write.dtype).unsqueeze(1), write)
    return _cast(out, qkv.dtype).view(qkv.shape[0], 2, heads, qkv.shape[3]), gates


def _attend_and_store(
    q_and_k: Tensor,
    v: Tensor,
    tables: tuple[Tensor, Tensor],
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    groups, room = keys.shape[2], min(keys.shape[1], tables[0].shape[0])

    def rotated(place: Tensor | int) -> tuple[Tensor, ...]:
        cos, sin = (_cast(table[place], v.dtype) for table in tables)
        first, second = q_and_k.chunk(2, -1)
        a, b = first * cos, second * cos
        both = torch.cat([a.addcmul_(second, sin, value=-1), b.addcmul_(first, sin)], -1)
        return both.split_with_sizes([both.shape[1] - groups, groups], 1)

    known = positions.tolist() if can_read(positions) else []
    if known and 0 <= min(known) == max(known) < room:  # as for one row, which needs no mask
        q, k = rotated(place := known[0])
        keys[:, place], values[:, place] = k, v
        return _attend(q, keys.narrow(1, 0, place + 1), values.narrow(1, 0, place + 1))

    places, rows = positions.clamp(0, room - 1), torch.arange(v.shape[0], device=v.device)
    (q, k), inside = rotated(places[:, None]), (places == positions)[:, None, None]
    for stored, new in (keys, k), (values, v):
        stored[rows, places] = new.to(stored.dtype).where(inside, stored[rows, places])
    used = min(max(*known, 0) + 1, room) if known else room
    visible = torch.arange(used, device=v.device) <= places[:, None]
    keys, values = (x[:, :used].where(visible[..., None, None], 0) for x in (keys, values))
    return _attend(q, keys, values, visible[:, None, None]).where(inside[..., None], torch.nan)


def _attend(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None = None) -> Tensor:
    """``[B, G, H / G, D]``: the heads of a group are the rows of its queries."""
    (batch, heads, size), groups = q.shape, keys.shape[2]
    grouped = q.reshape(batch, groups, heads // groups, size)
    keys, values = _cast(keys, q.dtype).transpose(1, 2), _cast(values, q.dtype).transpose(1, 2)
    return F.scaled_dot_product_attention(grouped, keys, values, visible)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)
