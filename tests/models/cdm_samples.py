"""What CDM's tests share: plain definitions, and changes that users make to a model."""

import torch
import torch.nn.functional as F
from parity import LoRA, assert_all_close, gradients
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from slotfuse.testing import assert_close


def loss_from_logits(model, tokens, targets):
    logits, aux_loss = model(tokens)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten()) + aux_loss


def uncached(model, prompt, max_new):
    """Greedy generation by its definition, for one prompt."""
    tokens = prompt[None]
    for _ in range(max_new):
        logits, _ = model(tokens[:, -model.cfg.max_len :])
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], 1)
    return tokens[0]


def assert_same_loss(model, loss, other, other_loss, tolerance=1e-4):
    assert_close(loss, other_loss, tolerance, "loss")
    assert_all_close(gradients(model, loss), gradients(other, other_loss), tolerance)


class Shapes(TorchDispatchMode):
    """Lists each operator that runs, with the shape of each output."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.seen += [(op, x.shape) for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        return result


class Bent(nn.Module):
    """An adapter that is not linear."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x).tanh()


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def _bend(output):
    return (output[0].tanh(), *output[1:]) if isinstance(output, tuple) else output.tanh()


def hook(model, name):
    model.get_submodule(name).register_forward_hook(lambda module, args, output: _bend(output))


def pre_hook(model, name):
    model.get_submodule(name).register_forward_pre_hook(lambda module, args: _bend(args))


def override(model, name):
    module = model.get_submodule(name)
    forward = module.forward
    module.forward = lambda *args: _bend(forward(*args))


def lora(model, name):
    torch.manual_seed(1)
    model.set_submodule(name, LoRA(model.get_submodule(name)))


def wrap(model, name):
    model.set_submodule(name, Bent(model.get_submodule(name)))


def parametrize(model, name):
    nn.utils.parametrize.register_parametrization(model.get_submodule(name), "weight", Doubled())


def add_bias(model, name):
    layer = model.get_submodule(name)
    layer.bias = nn.Parameter(torch.linspace(-1, 1, layer.out_features).to(layer.weight))


def _in_block(names):
    return [f"blocks.0.{name}" for name in names.split()]


LINEARS = [
    "head",
    *_in_block("cdm.route cdm.eta cdm.write_proj ffn.gate ffn.up ffn.down"),
    *(f"blocks.0.{part}.{x}_proj" for part in ("self_attn", "slot_xattn") for x in "qkvo"),
]
OTHERS = [
    "embed",
    "norm",
    "blocks.0",
    *_in_block("cdm self_attn self_attn.rope slot_xattn ffn dropout"),
    *_in_block("norm_sa norm_sx norm_cdm norm_ff"),
]
CHANGES = [
    *((hook, name) for name in LINEARS + OTHERS),
    *((lora, name) for name in LINEARS),
    *((pre_hook, name) for name in _in_block("cdm self_attn.k_proj slot_xattn.k_proj")),
    *((override, name) for name in _in_block("cdm self_attn self_attn.rope cdm.route norm_sx")),
    *((wrap, name) for name in _in_block("self_attn ffn slot_xattn.v_proj cdm.write_proj")),
    *((parametrize, name) for name in _in_block("slot_xattn.k_proj self_attn.q_proj norm_sa")),
    *((add_bias, name) for name in ["head", *_in_block("slot_xattn.v_proj ffn.down ffn.up")]),
]
