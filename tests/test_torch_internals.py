"""Each test fails if a new PyTorch changes a private interface that slotfuse relies on."""

import ast
import ctypes
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as module_globals
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from slotfuse import torch_internals


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad])
def test_in_function_transform(transform):
    seen = []
    transform(lambda x: seen.append(torch_internals.in_function_transform()) or x.sum())(
        torch.ones(2)
    )
    assert seen == [True]
    assert not torch_internals.in_function_transform()


def test_copy_each():
    targets, sources = [torch.zeros(2), torch.zeros(3).long()], [torch.ones(2), torch.arange(3)]
    torch_internals.copy_each(targets, sources)
    torch_internals.copy_each([], [])
    assert all(map(torch.equal, targets, sources))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("rows", [(1,), (3, 1)])
def test_onednn_linear(rows):
    x, weight, bias = torch.randn(*rows, 10)[..., ::2], torch.randn(5, 7).T, torch.randn(7)
    found = torch_internals.onednn_linear(x, weight, bias)
    torch.testing.assert_close(found, nn.functional.linear(x, weight, bias))


def test_always_recomputed():
    def policy(context, op, *args, **kwargs):
        asked.add(op)
        return torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE

    asked, hidden = set(), torch_internals.always_recomputed(torch.mm)
    forward, _ = torch.utils.checkpoint.create_selective_checkpoint_contexts(policy)
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter, forward:
        hidden(x, x).sin()
    assert asked == {torch.ops.aten.sin.default}
    assert counter.get_total_flops() == 16  # other modes still see it


def test_materialized():
    x, seen = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda gradient: seen.append(torch_internals.materialized(gradient) * 2))
    x.sgn().sum().backward()
    assert seen[0].add_(1).tolist() == [1, 1]
    assert torch_internals.materialized(x) is x


def test_in_forward_mode():
    with forward_ad.dual_level():
        assert torch_internals.in_forward_mode()
    assert not torch_internals.in_forward_mode()


def test_backward_pass_id():
    x, seen = torch.ones((), requires_grad=True), []
    y = x.sin()
    for tensor in x, y:
        tensor.register_hook(lambda _: seen.append(torch_internals.backward_pass_id()))
    for _ in range(2):
        y.backward(retain_graph=True)
    assert seen[0] == seen[1] != seen[2] == seen[3]


def test_in_dispatch_mode():
    with FlopCounterMode(display=False):
        assert torch_internals.in_dispatch_mode()
    assert not torch_internals.in_dispatch_mode()


def test_running_checkpoint_is_the_same_in_both_passes_and_differs_between_checkpoints():
    seen = []

    def step(x):
        seen.append(torch_internals.running_checkpoint())
        return x.sin()

    for _ in range(2):
        checkpoint(step, torch.ones((), requires_grad=True), use_reentrant=False).backward()
    assert [each.is_recomputation for each in seen] == [False, True] * 2
    assert seen[0].checkpoint is seen[1].checkpoint is not seen[2].checkpoint is seen[3].checkpoint
    with torch.autograd.graph.save_on_cpu():
        assert torch_internals.running_checkpoint() is None


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_float32_matmul_precision(precision, matmul_settings):
    matmul_settings.fp32_precision = precision
    assert torch_internals.float32_matmul_precision() == precision
    on_cpu = torch.backends.mkldnn.matmul.fp32_precision
    assert torch_internals.float32_matmul_precision("mkldnn") == on_cpu


def test_bare_apply():
    class Triple(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 3 * x)

    x = torch.ones((), requires_grad=True)
    y = torch_internals.bare_apply(Triple)(x)
    assert (y, *torch.autograd.grad(y, x)) == (3, 3)


def test_values_are_in_memory():
    x = torch.ones(2, requires_grad=True)
    elsewhere = [torch.ones(2, dtype=torch.cfloat).conj().imag]
    elsewhere += torch.autograd.grad(x.sgn().sum(), x)
    torch.func.grad(lambda x: elsewhere.append(x) or x.sum())(x)
    assert list(map(torch_internals.values_are_in_memory, elsewhere)) == [False] * 3
    assert torch_internals.values_are_in_memory(x)


@pytest.mark.parametrize("batched", [False, True])
def test_is_batched_gradient(batched):
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda gradient: seen.append(torch_internals.is_batched_gradient(gradient)))
    torch.autograd.grad(y, x, torch.eye(2) if batched else torch.ones(2), is_grads_batched=batched)
    assert seen == [batched]


@pytest.mark.gpu
def test_current_stream_handle():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_internals.current_stream_handle(stream.device.index) == stream.cuda_stream


@pytest.mark.parametrize("scope", ["own", "global"])
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_has_hooks(kind, scope):
    layer = nn.Linear(1, 1)
    owner, prefix = (layer, "register") if scope == "own" else (module_globals, "register_module")
    with getattr(owner, f"{prefix}_{kind}_hook")(lambda *_: None):
        assert torch_internals.has_hooks(layer)
    assert not torch_internals.has_hooks(layer)


def test_forward_hooks():
    layer = nn.Identity()
    layer.register_forward_hook(hook := lambda *_: "hooked")
    assert torch_internals.forward_hooks(layer).popitem()[1] is hook
    assert layer("plain") == "plain"


def test_in_ddp_forward(group_of_one):
    layer, seen = nn.Linear(1, 1), []
    layer.register_forward_hook(lambda *_: seen.append(torch_internals.in_ddp_forward()))
    nn.parallel.DistributedDataParallel(layer)(torch.ones(1))
    layer(torch.ones(1))
    assert seen == [True, False]


def test_is_compiled():
    layer = nn.Linear(1, 1)
    assert not torch_internals.is_compiled(layer)
    layer.compile(backend="eager")
    assert torch_internals.is_compiled(layer)


def test_is_parametrized():
    layer = nn.Linear(1, 1)
    assert not torch_internals.is_parametrized(layer)
    parametrize.register_parametrization(layer, "weight", nn.Identity())
    assert torch_internals.is_parametrized(layer)


def test_own_parameters():
    layer = nn.Linear(1, 1, bias=False)
    layer.child = nn.Linear(1, 1)
    weight, bias = torch_internals.own_parameters(layer)
    assert weight is layer.weight
    assert bias is None


def test_unsaved_buffers():
    module = nn.Module()
    module.saved, module.unsaved = (nn.Buffer(torch.ones(1), persistent=p) for p in (True, False))
    assert torch_internals.unsaved_buffers(module) == {"unsaved"}


def test_own_members():
    layer = nn.Linear(1, 1, bias=False)
    layer.first = layer.second = nn.Identity()
    layer.table = nn.Buffer(torch.ones(1))
    names = "weight", "bias", "first", "second", "table"
    assert torch_internals.own_members(layer) == {name: getattr(layer, name) for name in names}


def test_constant_under_compile():
    @torch_internals.constant_under_compile
    def untraceable():
        torch._dynamo.graph_break()
        return 3

    compiled = torch.compile(lambda x: x * untraceable(), fullgraph=True, backend="eager")
    assert compiled(torch.ones(())) == 3


def test_an_observed_module_hears_of_conversions_and_loads_inside_a_parent():
    heard = []

    class Listener(torch_internals.ObservedModule):
        def converting(self, convert):
            heard.append(convert(torch.ones(1)).dtype)
            return super().converting(convert)

        def before_loading(self, state, prefix, assign):
            heard.append((prefix, assign))
            state[prefix + "inner.weight"] = torch.full((1, 1), 7.0)

    parent = torch.nn.Sequential(Listener())
    parent[0].inner = torch.nn.Linear(1, 1, bias=False)
    parent.double().load_state_dict({}, assign=True)
    assert heard == [torch.float64, ("0.", True)]
    assert parent[0].inner.weight.item() == 7


def test_a_shared_parameter_is_the_same_object():
    first, second = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    torch_internals.share_parameter(second, "weight", first.weight)
    assert second.weight is first.weight


def test_an_assertion_on_the_device_raises_its_message():
    torch_internals.assert_on_device(torch.tensor(True), "never")
    with pytest.raises(RuntimeError, match="too far"):
        torch_internals.assert_on_device(torch.tensor(False), "too far")


def private_names_of_torch(source):
    """The private names that `source` takes from torch, or from one of its common classes."""
    owners = (torch.Tensor, nn.Module(), nn.parallel.DistributedDataParallel, torch.optim.Optimizer)
    members = {name for owner in owners for name in dir(owner)}
    tree, imported, found = ast.parse(source), {"torch"}, []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                path = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                if "torch" in path[:2]:
                    imported.add(alias.asname or alias.name)
                    found += path
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if node.attr in members or ast.unparse(node).split(".")[0] in imported:
                found.append(node.attr)
        elif isinstance(node, ast.FunctionDef) and node.name in members:
            found += [node.name] if node.col_offset else []  # a method, which overrides it
        elif isinstance(node, ast.Constant) and node.value in members:  # as for getattr
            found.append(node.value)
    return sorted({name for name in found if name.startswith("_") and not name.endswith("__")})


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("torch._C.anything()", "_C"),
        ("from torch.utils._pytree import tree_map", "_pytree"),
        ("from torch.autograd import forward_ad as ad; ad._current_level", "_current_level"),
        ("layer._modules", "_modules"),
        ("getattr(x, '_version')", "_version"),
        ("class Ours(Module):\n    def _apply(self): ...", "_apply"),
    ],
)
def test_private_names_are_recognised(source, name):
    assert private_names_of_torch(source) == [name]


def test_no_other_source_file_uses_a_private_name_of_torch():
    root = Path(__file__).parents[1]
    files = [*root.glob("python/slotfuse/**/*.py"), *root.glob("triton_kernels/**/*.py")]
    found = {file: private_names_of_torch(file.read_text("utf-8")) for file in files}
    assert [file.name for file in files if found[file]] == ["torch_internals.py"], {
        file.name: names for file, names in found.items() if names
    }


def test_the_library_path_names_the_extension_of_torch():
    assert hasattr(ctypes.CDLL(torch_internals.library_path()), "PyInit__C")


def test_a_module_inside_a_sharded_one_is_under_fsdp(group_of_one):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    parent = nn.Sequential(nn.Linear(1, 1))
    assert not torch_internals.is_under_fsdp(parent[0])
    fully_shard(parent, mesh=init_device_mesh("cpu", (1,)))
    assert torch_internals.is_under_fsdp(parent[0])


def test_distance_gradient():
    x, weights = torch.tensor([[[0.0, 0], [3, 4], [0, 0]]]), torch.arange(9.0).view(1, 3, 3)
    distances = (x[:, :, None] - x[:, None]).norm(dim=-1)
    expected = torch.tensor([[[-1.0], [3 + 5], [-7]]]) * torch.tensor([0.6, 0.8])
    torch.testing.assert_close(torch_internals.distance_gradient(weights, x, distances), expected)
