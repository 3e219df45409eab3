"""What a fingerprint sees and what it is blind to. The recorded hashes depend on all of it."""

import ast
import copy
import json
import linecache
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import slotfuse.patching
from slotfuse.patching import record as recording
from slotfuse.patching.fingerprint import fingerprint, short_hash
from slotfuse.patching.source import NoSourceError

SAMPLE = '''
import contextlib, functools, math, types
from dataclasses import dataclass

SCALE = 2
SIZES = {"small": (1, 2.5), "names": {"b", "a"}}
settings = types.SimpleNamespace(eps=1e-6, unused=0)


@dataclass(frozen=True)
class State:
    total: float
    steps: int = 0

    def __post_init__(self):
        assert self.steps >= 0


@functools.lru_cache
def depth(n):
    return 0 if n < 1 else 1 + depth(n // 2)


def scaled_by(factor):
    def decorate(function):
        @functools.wraps(function)
        def scaled(*args):
            return factor * function(*args)

        return scaled

    return decorate


@scaled_by(3)
def helper(x):
    return math.sqrt(x) + settings.eps


shifted = functools.partial(max, 1)


class Base:
    limit = 7

    def forward(self, x):
        return x + 1


class Sample(Base):
    @property
    def width(self):
        return SIZES["small"][0]

    @staticmethod
    def label(x):
        return f"{x!r:>{SCALE}} and {x:.{SCALE}f}{{}}" "é"

    def unused(self):
        return 1

    def forward(self, x, /, steps=4, *rest, mode=None, **options):
        """Much of Python's syntax."""
        total: float = sum([helper(item) for item in x[::2, ...] if item]) * SCALE
        with contextlib.suppress(KeyError), open(self.label(x)) as file:
            total += (lambda y=1: -y)() if (size := depth(steps)) > self.limit else size
        match mode:
            case {"a": [1, *others]} if others:
                del options[0]
        try:
            total = shifted(super().forward({**options, 1: self.width}))
        finally:
            print(*rest, file=file)
        return State(total)
'''
# If this has to change, every family has to be recorded again.
SAMPLE_HASH = "929760a42b9f327b"


@pytest.fixture
def load(tmp_path):
    def run(text, name="sample"):
        path, scope = tmp_path / f"{name}.py", {"__name__": __name__}
        path.write_text(text, "utf-8")
        exec(compile(text, str(path), "exec"), scope)
        return scope

    return run


def differences(load, old, new):
    assert old in SAMPLE
    before = fingerprint(load(SAMPLE)["Sample"], "forward")
    after = fingerprint(load(SAMPLE.replace(old, new), "edited")["Sample"], "forward")
    return {name for name in before | after if before.get(name) != after.get(name)}


def test_the_hashes_are_those_that_were_recorded(load):
    assert short_hash(fingerprint(load(SAMPLE)["Sample"], "forward")) == SAMPLE_HASH


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("SCALE = 2", "SCALE = 2.0", "SCALE"),
        ("2.5", "2.6", "SIZES"),
        ("eps=1e-6", "eps=1e-5", "settings.eps"),
        ("steps: int = 0", "steps: int = 1", "State"),
        ("self.steps >= 0", "self.steps > 0", "State"),
        ("n // 2", "n // 3", "depth"),
        ("@scaled_by(3)", "@scaled_by(4)", "factor"),
        ("math.sqrt(x) +", "math.sqrt(x) -", "function"),
        ("partial(max, 1)", "partial(min, 1)", "shifted"),
        ("limit = 7", "limit = 8", "self.limit"),
        ("x + 1", "x + 2", "self.forward"),
        ('["small"][0]', '["small"][1]', "self.width"),
        ("!r:>", "!r:<", "self.label"),
        ("steps=4", "steps=5", "self.forward"),
        ("mode=None", "mode=False", "self.forward"),
        ("SCALE = 2", "SCALE = 2\nsum = math.fsum", "a library function"),
        ("SCALE = 2", "SCALE = 2\nimport cmath as math", "a library function"),
    ],
)
def test_an_edit_changes_the_entry_that_holds_it(load, old, new, name):
    assert differences(load, old, new) == {name}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Much of Python's syntax.", "Other words."),
        (
            "        return x + 1",
            '        # A comment\n\n        "A docstring"\n        return (\nx)+1',
        ),
        ("total: float = sum", "total = sum"),
        ("def helper(x):", "def helper(x: 'State') -> float:"),
        ("import contextlib", "from __future__ import annotations\nimport contextlib"),
        ("1e-6", "0.000001"),
        ("unused=0", "unused=1"),
        ("        return 1\n", "        return 2\n"),
    ],
)
def test_what_cannot_change_the_result_changes_nothing(load, old, new):
    assert differences(load, old, new) == set()


@pytest.mark.parametrize(
    ("scale", "reason"),
    [
        ("__import__('torch').zeros(10**6)", "more than 10000 values"),
        ("__import__('pytest').main", "more than 40 functions"),
        ("__import__('torch').ones(1, device='meta')", "a value that cannot be read"),
    ],
)
def test_the_search_gives_up_on_what_no_original_uses(load, scale, reason):
    with pytest.raises(NoSourceError, match=reason):
        fingerprint(load(SAMPLE.replace("SCALE = 2", f"SCALE = {scale}"))["Sample"], "forward")


def test_a_model_of_transformers_is_read_and_the_library_around_it_is_not():
    from transformers.models.llama.modeling_llama import LlamaAttention, LlamaForCausalLM

    assert "rotate_half" in fingerprint(LlamaAttention, "forward")
    assert len(fingerprint(LlamaForCausalLM, "forward")) < 5


_LITERALS = (
    st.none() | st.booleans() | st.integers(0, 2) | st.floats(0, 2) | st.text("1,[", max_size=2)
)
_CONSTANTS = st.recursive(_LITERALS, st.lists, max_leaves=4)


@given(_CONSTANTS, _CONSTANTS)
def test_constants_have_the_same_hash_only_if_they_are_the_same(first, second):
    def using(constant):
        return fingerprint(type("Sample", (), {"forward": lambda self: constant}), "forward")

    assert using(first) == using(copy.deepcopy(first))
    assert (using(first) == using(second)) == (repr(first) == repr(second))


def test_pytorchs_decorators_are_told_apart():
    def forward(self):
        return 1

    decorators = torch.no_grad(), torch.enable_grad(), torch.inference_mode(), lambda f: f
    classes = [type("Sample", (), {"forward": decorate(forward)}) for decorate in decorators]
    assert len({short_hash(fingerprint(cls, "forward")) for cls in classes}) == len(decorators)


def test_pytorchs_decorators_hash_alike_in_every_release():
    class Sample:
        @torch.no_grad()
        def forward(self):
            return 1

    assert short_hash(fingerprint(Sample, "forward")) == "48f1f8a4a9985295"


def test_a_notebook_cell_is_read(monkeypatch):
    """IPython puts a cell in `linecache`, and compiles its statements one at a time."""
    cell, scope = SAMPLE.replace("Much of", "In a cell:"), {"__name__": __name__}
    cell = cell.replace("def helper(x):", 'def helper(x):\n    "Not read before."')
    monkeypatch.setitem(linecache.cache, "cell", (len(cell), None, cell.splitlines(True), "cell"))
    for statement in ast.parse(cell).body:
        exec(compile(ast.Module([statement], []), "cell", "exec"), scope)
    assert short_hash(fingerprint(scope["Sample"], "forward")) == SAMPLE_HASH


@pytest.mark.parametrize(
    ("now", "reason"), [(SAMPLE, "has changed"), ("def (", "has changed"), (None, "not available")]
)
def test_a_file_that_is_no_longer_the_running_code_is_not_believed(load, tmp_path, now, reason):
    cls = load(SAMPLE.replace("x + 1", "x + 99"))["Sample"]
    path = tmp_path / "sample.py"
    path.unlink() if now is None else path.write_text(now, "utf-8")
    with pytest.raises(NoSourceError, match=reason):
        fingerprint(cls, "forward")


# Imports the two files without slotfuse/__init__.py, so that PyTorch is not needed.
_WITHOUT_TORCH = """
import sys, types
for name in "slotfuse", "slotfuse.patching":
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [sys.argv[1]]
from slotfuse.patching.fingerprint import fingerprint, short_hash
from sample import Sample
print(short_hash(fingerprint(Sample, "forward")))
"""


def _other_pythons():
    found = [shutil.which(f"python3.{minor}") for minor in range(10, 20)]
    paths = [Path(path) for path in found if path and "shims" not in path]
    return sorted([*paths, *Path.home().glob(".pyenv/versions/3.1?.*/bin/python")])


@pytest.mark.parametrize("python", _other_pythons() or [sys.executable], ids=str)
def test_every_python_on_this_machine_agrees(python, tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLE, "utf-8")
    command = [python, "-B", "-c", _WITHOUT_TORCH, slotfuse.patching.__path__[0]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout.strip() == SAMPLE_HASH, done.stderr


def test_the_tool_adds_a_version_and_writes_only_names_and_hashes(tmp_path, monkeypatch):
    path = tmp_path / "cdm.json"
    monkeypatch.setattr(recording, "record_path", lambda family: path)
    for label in "first", "second":
        recording.main(["cdm", "bench.plain.cdm", label])
    releases = json.loads(path.read_text("utf-8"))
    assert list(releases) == ["first", "second"]
    assert releases["first"]["FFN"]["forward"].keys() == {"self.forward", "a library function"}
    with pytest.raises(ValueError, match="json has none of the classes RoPE, "):
        recording.main(["cdm", "json", "third"])
