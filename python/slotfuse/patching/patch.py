"""`patch` and `unpatch`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from slotfuse.backend import current_backend, triton_toolkit
from slotfuse.nn.norm import RMSNorm
from slotfuse.patching.classes import (
    Patched,
    Recipe,
    own_class,
    patched_class,
    recipe_for,
    swap,
    swap_back,
)
from slotfuse.patching.families import known_versions
from slotfuse.patching.fingerprint import fingerprint
from slotfuse.patching.probe import disagreement, rule_problem
from slotfuse.patching.recognition import Verdict, candidates, judge
from slotfuse.patching.report import PatchReport, in_brief
from slotfuse.patching.tables import hide_tables, restore_tables
from slotfuse.patching.wrappers import OutOfReachError, held_methods, put_back
from slotfuse.torch_internals import has_hooks

_ALREADY_OURS = "it already runs slotfuse's code"
_ON_FALLBACKS = (
    "Without a GPU that Triton can use, the patched code of a library runs PyTorch fallbacks, "
    "so expect no speed-up"
)
_NOT_PLAIN = "it has a hook, an adapter or code of its own, which the fused path would bypass"


def patch(model: nn.Module, *, force: bool = False) -> PatchReport:
    """Speed up `model` in place: any part of a model that slotfuse knows, and `torch.nn.RMSNorm`.

    A module gets our methods if its own are, by their fingerprints, the original's. Its parameters,
    buffers, children and hooks stay the same objects. Any other module is left as it is and is
    still called, and the report says why.

    With `force`, a module whose methods differ is patched too if it agrees with ours on a small
    probe. An edit that the probe does not meet is then lost.
    """
    _check("patch", model)
    if not isinstance(force, bool):
        raise TypeError(f"patch: force must be True or False, got {force!r}")
    found, read = candidates(model), cache(fingerprint)
    recipes: Callable[..., Recipe] = cache(recipe_for)
    on_meta = any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    verdicts, reasons = {}, {}
    for module, kinds in reversed(found.items()):  # a parent is judged with its children patched
        if any(isinstance(module, kind.ours) for kind in kinds):
            reasons[module] = _ALREADY_OURS
            continue
        verdict = verdicts[module] = judge(module, kinds, read)
        kind, attached = verdict.kind, {} if verdict.obstacles else verdict.kind.attach(module)
        cls, replaced = own_class(type(module)), frozenset(verdict.replaced)
        recipe = recipes(kind.ours, cls, replaced, tuple(attached))
        objections = _objections(module, verdict, recipe, force)
        if objections:
            reasons[module] = f"{in_brief(objections)}, so {kind.cost}"
            if kind.library and verdict.differing:
                reasons[module] += f" (slotfuse knows no {kind.library} release with this code)"
        else:
            _give_our_methods(module, recipe, attached)
            if on_meta:
                hide_tables(module, kind)

    report, fused_into_parent = PatchReport(), set[nn.Module]()
    for name, module in model.named_modules():
        if module in reasons:
            report.left_alone[name] = reasons[module]
        elif module in verdicts:
            report.add_changed(name, verdicts[module])
        elif isinstance(module, nn.RMSNorm) and module not in fused_into_parent:
            _patch_norm(name, module, report)

        if module in fused_into_parent and has_hooks(module):
            report.called[name] = "it has a hook, which the fused path would bypass"
        for kind in found.get(module, ()):
            if isinstance(module, kind.ours) and kind.unfused is not None:
                children = (f"{name}.{child}".lstrip(".") for child in kind.unfused(module))
                report.called |= dict.fromkeys(children, _NOT_PLAIN)
            elif isinstance(module, kind.ours):
                fused_into_parent |= {c for n, c in module.named_children() if n not in kind.stubs}
    libraries = {verdict.kind.library for m, verdict in verdicts.items() if m not in reasons}
    if any(libraries) and not _has_kernels():
        report.notes.append(_ON_FALLBACKS)
    return report


def unpatch(model: nn.Module) -> list[str]:
    """Give each patched module its own class back, and return their names."""
    _check("unpatch", model)
    patched: dict[str, Any] = {n: m for n, m in model.named_modules() if isinstance(m, Patched)}
    held = {name: _held_for_unpatching(name or "the model", m) for name, m in patched.items()}
    kinds = {
        module: next((kind for kind in known_versions() if kind.ours is module._recipe.ours), None)
        for module in patched.values()
    }
    for name, module in patched.items():
        swap_back(module)
        put_back(module, held[name])
    for module, kind in kinds.items():
        if kind is not None:
            restore_tables(module, kind, model)
            kind.restore(module)
    return list(patched)


def _check(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def _objections(module: nn.Module, verdict: Verdict, recipe: Recipe, force: bool) -> list[str]:
    """The reasons to leave `module` alone, if there are any."""
    if verdict.kind.rule in verdict.kept and not verdict.obstacles:
        problem = rule_problem(module, verdict.kind)
        return [] if problem is None else [verdict.kept[verdict.kind.rule], problem]
    if verdict.obstacles or not (force and verdict.differing):
        return [*verdict.obstacles, *verdict.differing.values()]
    problem = disagreement(module, verdict.kind, recipe)
    return [] if problem is None else [problem, *verdict.differing.values()]


def _give_our_methods(module: nn.Module, recipe: Recipe, attached: Any) -> None:
    try:
        held = held_methods(module, recipe.replaced, patched_class(recipe))
    except OutOfReachError:
        held = {}  # whatever holds the original's method goes on calling it
    swap(module, recipe, attached)
    put_back(module, held)


def _held_for_unpatching(name: str, module: Any) -> dict[str, Any]:
    """Raises, before anything has changed, if `module` would not work once it is unpatched."""
    if Patched not in own_class(type(module)).__bases__:
        raise ValueError(
            f"unpatch: {name} has had its class changed again since it was patched; undo that first"
        )
    try:
        return held_methods(module, module._recipe.replaced, module._recipe.theirs)
    except OutOfReachError:
        raise ValueError(
            f"unpatch: {name} has a wrapper that keeps one of slotfuse's methods in a global "
            "variable; remove the wrapper first"
        ) from None


def _has_kernels() -> bool:
    # What counts is the machine, since a model is often patched before it is moved to the GPU.
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return current_backend() == "kernel" or (device.type == "cuda" and not triton_toolkit(device))


def _patch_norm(name: str, norm: nn.RMSNorm, report: PatchReport) -> None:
    if isinstance(norm, RMSNorm):
        report.left_alone[name] = _ALREADY_OURS
    elif type(norm).forward is not nn.RMSNorm.forward:
        report.left_alone[name] = "its forward is not that of torch.nn.RMSNorm"
    elif not _has_kernels():
        report.left_alone[name] = "PyTorch's RMSNorm is as fast without a GPU that Triton can use"
    else:
        _give_our_methods(norm, recipe_for(RMSNorm, own_class(type(norm)), ["forward"], ()), {})
        report.changed[name] = RMSNorm.__name__
