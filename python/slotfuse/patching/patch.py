"""`patch` and `unpatch`."""

from typing import Any

import torch
from torch import nn

from slotfuse.backend import current_backend, triton_toolkit
from slotfuse.nn.fusion import runs_as
from slotfuse.nn.norm import RMSNorm
from slotfuse.patching import cdm, conveyer, n_transformer
from slotfuse.patching.classes import Patched, methods_of, swap, swap_back
from slotfuse.patching.inspection import overridden_in_subclass, visible_edit
from slotfuse.patching.kind import Kind
from slotfuse.patching.probe import disagreement, probing
from slotfuse.patching.report import PatchReport
from slotfuse.patching.stand_in import StandIns
from slotfuse.torch_internals import has_hooks

KINDS = (*cdm.KINDS, *conveyer.KINDS, *n_transformer.KINDS)


def patch(model: nn.Module) -> PatchReport:
    """Speed up `model` in place: any part of the three originals, and any `torch.nn.RMSNorm`.

    A module that has the structure of an original's class, and behaves like ours on a small probe,
    gets our methods. Its parameters, buffers, children and hooks stay the same objects. Any other
    module is left as it is, and is still called.
    """
    _check("patch", model)
    kinds = _recognise(model)
    with probing():
        verdicts = _judge(kinds)

    report, fused_into_parent = PatchReport(), set[nn.Module]()
    for name, module in model.named_modules():
        kind, verdict = kinds.get(module), verdicts.get(module)
        if kind is not None and isinstance(verdict, frozenset):
            swap(module, kind.ours, verdict, kind.attach(module))
            report.changed[name] = kind.ours.__name__
            report.repairs += [repair for repair in kind.repairs if repair not in report.repairs]
        elif isinstance(verdict, str):
            report.left_alone[name] = verdict
        elif isinstance(module, nn.RMSNorm) and module not in fused_into_parent:
            _patch_norm(name, module, report)

        if module in fused_into_parent and has_hooks(module):
            report.called[name] = "it has a hook, which the fused path would bypass"
        if kind is not None and isinstance(module, kind.ours):
            fused_into_parent.update(c for n, c in module.named_children() if n not in kind.stubs)
    return report


def unpatch(model: nn.Module) -> list[str]:
    """Give each patched module its own class back, and return their names."""
    _check("unpatch", model)
    patched: dict[str, Any] = {
        name: module for name, module in model.named_modules() if isinstance(module, Patched)
    }
    for name, module in patched.items():
        if Patched not in type(module).__bases__:
            raise ValueError(
                f"unpatch: {name or 'the model'} has had its class changed again since it was "
                "patched; undo that first"
            )
    kinds = _recognise(model)
    for module in patched.values():
        swap_back(module)
    for module in patched.values():
        if module in kinds:
            kinds[module].restore(module)
    return list(patched)


def _check(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def _recognise(model: nn.Module) -> dict[nn.Module, Kind]:
    """The kind of each module that has the structure of one, parents before their children."""
    kinds: dict[nn.Module, Kind] = {}
    parts: set[nn.Module] = set()
    for module in model.modules():
        candidates = [kind for kind in KINDS if kind.standalone or module in parts]
        kind = next((kind for kind in candidates if kind.fits(module)), None)
        if kind is not None and not isinstance(module, nn.RMSNorm):
            kinds[module] = kind
            parts.update(child for n, child in module.named_children() if n not in kind.stubs)
    return kinds


def _judge(kinds: dict[nn.Module, Kind]) -> dict[nn.Module, frozenset[str] | str]:
    """For each recognised module, the methods to replace or the reason to leave it alone.

    Children go first, and the stand-ins of those that pass keep our methods. So a probe judges one
    module's own code, among the parts that it is going to have.
    """
    stand_ins = StandIns(kinds)
    verdicts: dict[nn.Module, frozenset[str] | str] = {}
    for module, kind in reversed(kinds.items()):
        if isinstance(module, kind.ours):
            verdicts[module] = "it already runs slotfuse's code"
            continue
        try:
            verdicts[module] = _verdict(module, kind, stand_ins.of(module))
        except Exception as error:  # an edited copy may hold anything under the expected names
            verdicts[module] = f"it could not be probed: {error!r}"
    return verdicts


def _verdict(module: nn.Module, kind: Kind, stand_in: nn.Module) -> frozenset[str] | str:
    for name in kind.requires:
        part = stand_in.get_submodule(name)
        if not any(isinstance(part, other.ours) for other in KINDS):
            return f"its {name} was left alone"
    # A copy may lack some of the original's methods. It then simply gains ours.
    own = methods_of(type(module)).keys()
    probed = {call.method for call in kind.calls(stand_in)}
    if not probed & own or "forward" in probed - own:
        return "it does not have the original's methods"
    replaced = frozenset(own & {*probed, *kind.helpers})
    problem = visible_edit(module, kind, replaced)
    if problem is not None:
        return problem
    for _ in range(kind.attempts):
        calls = [call for call in kind.calls(stand_in) if call.method in replaced]
        problem = disagreement(stand_in, kind, calls, replaced)
        if problem is None:
            # Someone wrote an override for a reason, even if the probe did not meet it.
            overrides = {name for name in replaced if overridden_in_subclass(type(module), name)}
            replaced -= overrides - {"forward"}
            swap(stand_in, kind.ours, replaced, kind.attach(stand_in))
            return replaced
    return str(problem)


def _patch_norm(name: str, norm: nn.RMSNorm, report: PatchReport) -> None:
    # What counts is the machine, since a model is often patched before it is moved to the GPU.
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    faster = current_backend() == "kernel" or (device.type == "cuda" and not triton_toolkit(device))
    if isinstance(norm, RMSNorm):
        report.left_alone[name] = "it already runs slotfuse's code"
    elif not runs_as(norm, nn.RMSNorm):
        report.left_alone[name] = "its forward is not that of torch.nn.RMSNorm"
    elif not faster:
        report.left_alone[name] = "PyTorch's RMSNorm is as fast without a GPU that Triton can use"
    else:
        swap(norm, RMSNorm, frozenset(["forward"]), {})
        report.changed[name] = RMSNorm.__name__
