import slotfuse
from cases import Case, randn


def definition(route_logits, eta_logits):
    weights = (route_logits - route_logits.amax(-1, keepdim=True)).exp()
    write = weights / weights.sum(-1, keepdim=True) / (1 + (-eta_logits).exp())
    return write, (1 - write).log()


def make(B=2, T=5, M=6):
    return {"route_logits": 2 * randn(B, T, M), "eta_logits": 2 * randn(B, T, 1)}


GATES = Case(
    name="slot_gates",
    op=slotfuse.slot_gates,
    definition=definition,
    make=make,
    activations=("route_logits", "eta_logits"),
    batched=("route_logits", "eta_logits"),
    tiny={"T": 2, "M": 3},
    awkward=({"M": 1}, {"M": 17, "T": 33}, {"M": 48}, {"T": 0}),
    tiles=({"M": 16}, {"M": 4096}),
)
CASES = [GATES]
