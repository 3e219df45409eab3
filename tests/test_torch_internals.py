"""Each test fails if a new PyTorch changes a private interface that slotfuse relies on."""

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


def test_in_forward_mode():
    with forward_ad.dual_level():
        assert torch_internals.in_forward_mode()
    assert not torch_internals.in_forward_mode()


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
    assert None not in seen
    assert seen[0] is seen[1] is not seen[2] is seen[3]
    with torch.autograd.graph.save_on_cpu():
        assert torch_internals.running_checkpoint() is None


def test_is_lazy_zero():
    x = torch.ones(2, requires_grad=True)
    (lazy,) = torch.autograd.grad(x.sgn().sum(), x)
    assert torch_internals.is_lazy_zero(lazy)
    assert not torch_internals.is_lazy_zero(torch.zeros(2))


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
