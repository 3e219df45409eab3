"""Record the fingerprints of a version of a family's code, so that `patch` recognises it.

Do this only for code that a parity test has shown to behave like slotfuse's classes.
"""

import argparse
import json
from importlib import import_module
from types import ModuleType

from slotfuse.patching.classes import methods_of
from slotfuse.patching.families import FAMILIES, Version, kinds_of, record_path
from slotfuse.patching.fingerprint import fingerprint


def record(family: str, source: ModuleType) -> dict[str, Version]:
    """The fingerprints of those classes of `family` that `source` defines, by class and method."""
    rules = {kind.name: kind.rule for kind in kinds_of(family)}
    names = list(rules)
    found = {name: getattr(source, name) for name in names if hasattr(source, name)}
    classes = {name: cls for name, cls in found.items() if cls.__module__ == source.__name__}
    if not classes:
        raise ValueError(f"{source.__name__} has none of the classes {', '.join(names)}")
    return {name: _version_of(cls, rules[name]) for name, cls in classes.items()}


def _version_of(cls: type, rule: str) -> Version:
    """A method that a library supplies has an empty fingerprint. Only ``__call__`` needs one."""
    found = {method: fingerprint(cls, method, rule) for method in methods_of(cls)}
    return {method: hashes for method, hashes in found.items() if hashes or method == "__call__"}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m slotfuse.patching.record", description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("module", help="the name by which the code is imported")
    parser.add_argument("label", help="a name for this version; an earlier one of it is replaced")
    options = parser.parse_args(argv)

    path = record_path(options.family)
    releases = json.loads(path.read_text("utf-8")) if path.exists() else {}
    releases[options.label] = record(options.family, import_module(options.module))
    path.write_text(json.dumps(releases, indent=1, sort_keys=True) + "\n", "utf-8")
    print(f"Recorded {', '.join(releases[options.label])} in {path}")


if __name__ == "__main__":
    main()
