"""Reference for `decode_step`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from slotfuse.backend import can_read
from slotfuse.precision import wide_dtype, without_autocast
from slotfuse.reference.rope import rotate


def decode_step(
    qkv: Tensor,
    route_logits: Tensor,
    eta_logits: Tensor,
    rate_logits: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    frozen: Tensor | None,
    keys: Tensor,
    values: Tensor,
    slot_keys: Tensor,
    slot_values: Tensor,
) -> tuple[Tensor, Tensor]:
    wide, groups = wide_dtype(qkv, slot_keys), keys.shape[2]
    for_tokens, for_slots = qkv.to(wide).unbind(1)
    q, k, v = for_slots.split([qkv.shape[2] - 2 * groups, groups, groups], 1)
    with without_autocast(qkv):
        attended = _attend_and_store(for_tokens, cos, sin, positions, keys, values)
        recalled = _attend(q, slot_keys, slot_values)

    write = gates = route_logits.softmax(-1, dtype=wide) * eta_logits.to(wide).sigmoid()
    if rate_logits is not None:
        write = gates * rate_logits.to(wide).sigmoid()
    if frozen is not None:
        write = write.masked_fill(frozen[:, None], 0)
    write = write.to(slot_keys.dtype)[..., None, None]
    slot_keys.lerp_(k.to(write.dtype)[:, None], write)
    slot_values.lerp_(v.to(write.dtype)[:, None], write)
    return torch.stack([attended, recalled], 1).to(qkv.dtype), gates


def _attend_and_store(
    qkv: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    groups, room = keys.shape[2], min(keys.shape[1], cos.shape[0])
    q_and_k, v = qkv.split([qkv.shape[1] - groups, groups], 1)

    def rotated(place: Tensor | int) -> list[Tensor]:
        phases = (table[place].to(qkv.dtype).unsqueeze(-2) for table in (cos, sin))
        return rotate(q_and_k, *phases).split([q_and_k.shape[1] - groups, groups], 1)

    known = positions.tolist() if can_read(positions) else []
    if known and 0 <= min(known) == max(known) < room:  # as for one row, which needs no mask
        q, k = rotated(place := known[0])
        keys[:, place], values[:, place] = k, v
        return _attend(q, keys[:, : place + 1], values[:, : place + 1])

    places, rows = positions.clamp(0, room - 1), torch.arange(qkv.shape[0], device=qkv.device)
    (q, k), inside = rotated(places), (places == positions)[:, None, None]
    for stored, new in (keys, k), (values, v):
        stored[rows, places] = new.to(stored.dtype).where(inside, stored[rows, places])
    used = min(max(*known, 0) + 1, room) if known else room
    visible = torch.arange(used, device=qkv.device) <= places[:, None]
    keys, values = (x[:, :used].where(visible[..., None, None], 0) for x in (keys, values))
    return _attend(q, keys, values, visible[:, None, None]).where(inside, torch.nan)


def _attend(q: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None = None) -> Tensor:
    """The heads of a group are the rows of its queries."""
    keys, values = (x.to(q.dtype).transpose(1, 2) for x in (keys, values))
    grouped = q.unflatten(1, (keys.shape[1], q.shape[1] // keys.shape[1]))
    return F.scaled_dot_product_attention(grouped, keys, values, visible).flatten(1, 2)
