"""What `patch` did."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from slotfuse.patching.recognition import Verdict


@dataclass(repr=False)
class PatchReport:
    """Modules go by their names in ``model.named_modules()``. Print it for a summary."""

    changed: dict[str, str] = field(default_factory=dict)  # to the class whose methods it now has
    left_alone: dict[str, str] = field(default_factory=dict)  # to the reason
    called: dict[str, str] = field(default_factory=dict)  # instead of being fused, to the reason
    repairs: list[str] = field(default_factory=list)  # defects of the original that are now gone
    kept: dict[str, str] = field(default_factory=dict)  # methods of changed modules, to the reason
    forced: dict[str, str] = field(default_factory=dict)  # changed modules, to how they differed
    notes: list[str] = field(default_factory=list)  # on the model as a whole

    def add_changed(self, name: str, verdict: Verdict) -> None:
        self.changed[name] = verdict.kind.ours.__name__
        if verdict.differing:
            self.forced[name] = in_brief(verdict.differing.values())
        for method, reason in verdict.kept.items():
            self.kept[f"{name}.{method}".lstrip(".")] = f"{reason}, so it runs at its own speed"
        for repair, method in verdict.kind.repairs.items():
            if method not in verdict.kept and repair not in self.repairs:
                self.repairs.append(repair)

    def __repr__(self) -> str:
        sections = {
            "Changed": _rows(self.changed),
            "Changed by force, which drops any edit that the probe missed": _rows(self.forced),
            "Methods kept in place of ours": _rows(self.kept),
            "Left alone": _rows(self.left_alone),
            "Still called as modules, which is slower": _rows(self.called),
            "Repaired": self.repairs,
            "Notes": self.notes,
        }
        lines = [f"slotfuse.patch changed {len(self.changed)} modules."]
        if not any(sections.values()):
            lines.append("It found no part of a model that it knows, and no torch.nn.RMSNorm.")
        for title, rows in sections.items():
            if rows:
                lines += [f"{title}:", *(f"  {row}" for row in rows)]
        return "\n".join(lines)


def in_brief(reasons: Iterable[str]) -> str:
    """The first few different `reasons`, and how many more there are."""
    distinct = list(dict.fromkeys(reasons))
    return "; ".join(distinct[:3]) + (f" (and {len(distinct) - 3} more)" if distinct[3:] else "")


def _rows(entries: dict[str, str]) -> list[str]:
    """One row for modules that have the same entry and whose names differ only in an index."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, entry in entries.items():
        pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
        groups.setdefault((pattern, entry), []).append(name)
    return [
        f"{pattern} ({len(names)}): {entry}" if names[1:] else f"{names[0] or '(model)'}: {entry}"
        for (pattern, entry), names in groups.items()
    ]
