"""Whether a module is the code that one of our classes stands for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from slotfuse.patching.classes import methods_of, own_class
from slotfuse.patching.families import FAMILIES, Version, kinds_of, known_versions
from slotfuse.patching.fingerprint import LIBRARY_CALLS, Fingerprint
from slotfuse.patching.kind import Kind
from slotfuse.patching.source import NoSourceError
from slotfuse.patching.tables import holds_table
from slotfuse.patching.wrappers import OutOfReachError, held_methods
from slotfuse.torch_internals import own_members

Reader = Callable[[type, str, str], Fingerprint]
"""`fingerprint`, with a cache that lasts for one call of `patch`."""

_ALWAYS_INDEPENDENT = (
    "extra_repr",
    "reset_parameters",
    "from_checkpoint",
    "save_checkpoint",
    "generate",
    "stream",
    "new_cache",
)


@dataclass
class Verdict:
    """How a module compares with one known version of a kind. The values are reasons."""

    kind: Kind
    replaced: set[str] = field(default_factory=set)
    kept: dict[str, str] = field(
        default_factory=dict
    )  # independent methods or a rule, if not known
    differing: dict[str, str] = field(default_factory=dict)  # the others, which `force` overrides
    obstacles: list[str] = field(default_factory=list)  # and what it does not
    distance: int = 0  # the number of hashes that differ


def judge(module: nn.Module, kinds: list[Kind], read: Reader) -> Verdict:
    """The verdict for the known version, of any of `kinds`, that `module` is closest to."""
    versions = [(kind, version) for kind in kinds for version in known_versions()[kind]]
    verdicts = [_compare(module, kind, version, read) for kind, version in versions]
    return min(verdicts, key=_remoteness)


def _remoteness(verdict: Verdict) -> tuple[int, ...]:
    """Known code comes first, and then the kind that says the most about a module's structure."""
    doubts = len(verdict.obstacles), len(verdict.differing)
    return any(doubts), -len(verdict.kind.attributes), *doubts, verdict.distance


def _compare(module: nn.Module, kind: Kind, version: Version, read: Reader) -> Verdict:
    cls, verdict = own_class(type(module)), Verdict(kind, obstacles=_misfits(module, kind))
    ours, theirs, held = (
        methods_of(kind.ours),
        methods_of(cls),
        {*vars(module), *own_members(module)},
    )
    shared = version.keys() & theirs.keys() - {"__init__"}
    if not shared or "forward" in version.keys() - shared:
        verdict.obstacles.append("it does not have the original's methods")

    # Whoever calls a module runs its __call__, which a parent that fuses it would skip.
    for name in sorted({*ours, "__call__"} - kind.attributes - {"__init__"}):
        independent = name in (*kind.independent, *_ALWAYS_INDEPENDENT)
        independent |= isinstance(ours.get(name), property)
        # Where ours overrides a method of every module, it calls theirs through super().
        extended = hasattr(nn.Module, name) and name not in ("forward", "__call__")
        if name in shared:
            reason, distance = _difference(read, cls, name, version[name], kind.rule)
            verdict.distance += distance
            if reason is not None:
                (verdict.kept if independent else verdict.differing)[name] = reason
        elif independent and name in theirs:
            verdict.kept[name] = f"its {name} is its own"
        elif not (independent or extended) and (name in held - {"forward"} or _defines(cls, name)):
            verdict.obstacles.append(f"it has a {name} of its own, where the original has none")
        if name not in verdict.kept:
            verdict.replaced.add(name)

    if list(verdict.differing) == [kind.rule]:
        verdict.kept[kind.rule] = verdict.differing.pop(kind.rule)
        verdict.replaced.remove(kind.rule)

    relied_on = verdict.replaced - set(kind.independent)
    used = {piece for name in relied_on for piece in version.get(name, ())}
    for name in sorted(held):
        if f"self.{name}" in used and not (name == "forward" and _wraps_forward(module, kind)):
            verdict.obstacles.append(f"its {name} is replaced on the instance")
    if not verdict.obstacles:
        verdict.obstacles += _other_tables(module, kind, version, read)
    return verdict


def _difference(
    read: Reader, cls: type, method: str, known: Fingerprint, rule: str
) -> tuple[str | None, int]:
    """How `method` differs from a `known` one, if it does, and in how many places."""
    try:
        found = read(cls, method, rule)
    except NoSourceError as error:
        return f"the source of its {method} {error}", len(known)
    changed = [name for name in {**found, **known} if found.get(name) != known.get(name)]
    if not changed:
        return None, 0
    # An edit also changes what a function leads to, so blame what is nearest to the method.
    members = [name.removeprefix("self.") for name in changed if name.startswith("self.")]
    if members:
        culprit = method if method in members else members[0]
        return f"its {culprit} differs from the original's", len(changed)
    helper = min(changed, key=lambda name: (name == LIBRARY_CALLS, name not in known))
    return f"its {method} uses {helper}, which differs from the original's", len(changed)


def candidates(model: nn.Module) -> dict[nn.Module, list[Kind]]:
    """The kinds that each module of `model` looks like, parents before their children."""
    found: dict[nn.Module, list[Kind]] = {}
    relatives: dict[nn.Module, tuple[Kind, ...]] = {}  # the kinds of its parent's family
    for module in model.modules():
        kinds = [k for k in known_versions() if k.distinctive or k in relatives.get(module, ())]
        kinds = [kind for kind in kinds if _looks_like(module, kind)]
        if kinds and not own_class(type(module)).__module__.startswith("torch.nn."):
            found[module] = kinds
            family = tuple(k for f in map(kinds_of, FAMILIES) if set(f) & set(kinds) for k in f)
            relatives |= {c: family for n, c in module.named_children() if n not in kinds[0].stubs}
    return found


def _looks_like(module: nn.Module, kind: Kind) -> bool:
    missing = _missing(module, kind)
    named_alike = any(base.__name__ == kind.name for base in type(module).__mro__)
    return not missing or (named_alike and 2 * len(missing) < len(kind.attributes))


def _missing(module: nn.Module, kind: Kind) -> list[str]:
    """A wrapper that passes on requests for attributes does not count as having them."""
    names = kind.attributes - vars(module).keys() - own_members(module).keys()
    return sorted(name for name in names if not hasattr(type(module), name))


def _defines(cls: type, name: str) -> bool:
    return any(name in vars(base) for base in cls.__mro__ if base not in (nn.Module, object))


def _misfits(module: nn.Module, kind: Kind) -> list[str]:
    """How the module is built otherwise than our methods expect, whatever its ``__init__`` is."""
    members = own_members(module)
    misfits = [f"it has no {name}" for name in _missing(module, kind)]
    for name in kind.parts.split():
        if name in vars(module):
            misfits.append(f"its {name} is not a module or a parameter, as the original's is")
    for name in kind.settings.split():
        if isinstance(members.get(name), nn.Parameter | nn.Module):
            misfits.append(f"its {name} is learned, where the original's is fixed")
    return misfits or list(kind.misfits(module))


def _wraps_forward(module: nn.Module, kind: Kind) -> bool:
    """Whether the instance's forward leads to its class's, so that it can be led to ours."""
    try:
        return "forward" in held_methods(module, frozenset(["forward"]), kind.ours)
    except OutOfReachError:
        return False


def _other_tables(module: nn.Module, kind: Kind, version: Version, read: Reader) -> Iterator[str]:
    for name, expected in kind.tables(module).items():
        table: Tensor = getattr(module, name)
        if table.is_meta and not _has_known_init(module, kind, version, read):
            yield "its __init__ differs from the original's, and its tables have no values to check"
        elif not table.is_meta and not holds_table(table, expected):
            yield f"its {name} holds other values than the original's (or a loader left it unset)"


def _has_known_init(module: nn.Module, kind: Kind, version: Version, read: Reader) -> bool:
    """Its initial weights do not count, nor do PyTorch's initialisers, which transformers
    replaces while it loads a model."""
    ignored = {LIBRARY_CALLS, *(f"self.{name}" for name in kind.independent)}
    try:
        found = read(own_class(type(module)), "__init__", kind.rule)
    except NoSourceError:
        return False
    return all(
        found.get(n) == known for n, known in version["__init__"].items() if n not in ignored
    )
