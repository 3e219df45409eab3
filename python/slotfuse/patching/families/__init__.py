"""The model families that `patch` knows. Each is two files in this folder, found by their names.

``<family>.py`` lists its classes as ``KINDS``. ``<family>.json`` holds the fingerprints of each
known version of their code, and is written by ``python -m slotfuse.patching.record``.
"""

import json
import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

from slotfuse.patching.fingerprint import Fingerprint
from slotfuse.patching.kind import Kind

Version = dict[str, Fingerprint]
"""One version of a class: the fingerprint of each of its methods."""

FAMILIES = [family.name for family in pkgutil.iter_modules(__path__)]


def kinds_of(family: str) -> tuple[Kind, ...]:
    return import_module(f"{__name__}.{family}").KINDS


def record_path(family: str) -> Path:
    return Path(__file__).with_name(f"{family}.json")


@cache
def known_versions() -> dict[Kind, list[Version]]:
    """Every kind of every family, with the versions of its code that may be replaced."""
    known = {}
    for family in FAMILIES:
        releases = json.loads(record_path(family).read_text("utf-8")).values()
        for kind in kinds_of(family):
            versions = [classes[kind.name] for classes in releases if kind.name in classes]
            known[kind] = [found for n, found in enumerate(versions) if found not in versions[:n]]
    return known
