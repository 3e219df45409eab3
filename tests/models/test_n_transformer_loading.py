"""Every usual way to build the N-Transformer without memory and then load it."""

import pytest
import torch
from n_transformer_plain import random_tokens, small_model, wrapped
from parity import assert_all_close, unsettle
from with_pytorch import outcome


def on_meta(build):
    with torch.device("meta"):
        return build()


def saved_once(model, folder):
    """A safetensors file, which keeps one of two tied names."""
    from safetensors.torch import save_model

    save_model(model, folder / "model.safetensors", {"format": "pt"})
    return str(folder / "model.safetensors")


def copied_into_empty(saved, build, folder):
    model = on_meta(build).to_empty(device="cpu")
    model.load_state_dict(saved.state_dict())
    return model


def assigned_inside_a_parent(saved, build, folder):
    torch.save(torch.nn.Sequential(saved).state_dict(), folder / "model.pt")
    parent = torch.nn.Sequential(on_meta(build))
    parent.load_state_dict(torch.load(folder / "model.pt", mmap=True), assign=True)
    return parent[0]


def assigned_from_safetensors(saved, build, folder):
    from safetensors.torch import load_file

    model = on_meta(build)
    model.load_state_dict(load_file(saved_once(saved, folder)), assign=True, strict=False)
    return model


def by_accelerate(saved, build, folder):
    from accelerate import init_empty_weights, load_checkpoint_and_dispatch

    with init_empty_weights():
        model = build()
    if hasattr(model.lm, "model"):
        model.lm.model.tie_weights()  # as accelerate asks for any model of transformers
    return load_checkpoint_and_dispatch(model, saved_once(saved, folder), device_map={"": "cpu"})


def by_transformers(saved, build, folder):
    from transformers import PretrainedConfig, PreTrainedModel

    class Parent(PreTrainedModel):
        config_class = PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.inner = build()
            self.post_init()

    parent = Parent(PretrainedConfig())
    parent.inner.load_state_dict(saved.state_dict())
    parent.save_pretrained(folder)
    return Parent.from_pretrained(folder).inner


@pytest.mark.parametrize("build", [small_model, wrapped])
@pytest.mark.parametrize(
    "load",
    [
        copied_into_empty,
        assigned_inside_a_parent,
        assigned_from_safetensors,
        by_accelerate,
        by_transformers,
    ],
)
@pytest.mark.usefixtures("nan_filled_allocations")
def test_loading_gives_the_saved_model_with_its_ties(load, build, tmp_path):
    saved, tokens = unsettle(build()), random_tokens(2, 5)
    loaded = load(saved, build, tmp_path)
    results = [outcome(m, lambda m=m: m(tokens, targets=tokens)) for m in (loaded, saved)]
    assert_all_close(*results, 1e-6)


def test_a_model_on_the_meta_device_gives_shapes():
    tokens = random_tokens(2, 5, device="meta")
    assert on_meta(small_model)(tokens, targets=tokens).shape == ()
