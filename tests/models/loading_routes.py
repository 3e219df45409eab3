"""Every usual way to build a module without memory and then load it.

Each route takes ``build()``, a saved module that it built, and a folder. It returns the loaded one.
"""

import accelerate
import pytest
import safetensors.torch
import torch
from torch import nn


def _on_meta(build):
    with torch.device("meta"):
        return build()


def _copied(saved):
    """A state dict in which, as in many files, tied names share no memory."""
    return {name: tensor.clone() for name, tensor in saved.state_dict().items()}


def _safetensors_file(saved, folder):
    path = str(folder / "model.safetensors")
    safetensors.torch.save_model(saved, path, {"format": "pt"})  # keeps one of two tied names
    return path


def to_empty(build, saved, folder):
    module = _on_meta(build).to_empty(device="cpu")
    module.load_state_dict(_copied(saved))
    return module


def to_empty_from_the_cpu(build, saved, folder):
    module = build().to_empty(device="cpu")
    safetensors.torch.load_model(module, _safetensors_file(saved, folder))
    return module


def assign(build, saved, folder):
    module = _on_meta(build)
    module.load_state_dict(_copied(saved), assign=True)
    return module


def assign_safetensors(build, saved, folder):
    module, state = _on_meta(build), safetensors.torch.load_file(_safetensors_file(saved, folder))
    module.load_state_dict(state, assign=True, strict=False)
    return module


def assign_the_last_tied_name(build, saved, folder):
    state = {id(x): (name, x.detach()) for name, x in saved.state_dict(keep_vars=True).items()}
    module = _on_meta(build)
    module.load_state_dict({name: x.clone() for name, x in state.values()}, False, assign=True)
    return module.to("cpu")


def accelerate_dispatch(build, saved, folder):
    with accelerate.init_empty_weights():
        module = build()
    path = _safetensors_file(saved, folder)
    return accelerate.load_checkpoint_and_dispatch(module, path, device_map={"": "cpu"})


def accelerate_with_empty_buffers(build, saved, folder):
    with accelerate.init_empty_weights(include_buffers=True):
        module = build()
    torch.save(saved.state_dict(), folder / "model.bin")
    accelerate.load_checkpoint_in_model(module, str(folder / "model.bin"), device_map={"": "cpu"})
    return module


def from_pretrained(build, saved, folder):
    import transformers  # slow

    class Pretrained(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.inner = build()
            self.post_init()

    wrapper = Pretrained(transformers.PretrainedConfig())
    wrapper.inner = saved
    wrapper.save_pretrained(folder)
    return Pretrained.from_pretrained(folder).inner


def _inside_a_parent(route):
    def load(build, saved, folder):
        return route(lambda: nn.Sequential(build()), nn.Sequential(saved), folder)[0]

    return load


_ROUTES = [
    to_empty,
    to_empty_from_the_cpu,
    assign,
    assign_safetensors,
    assign_the_last_tied_name,
    accelerate_dispatch,
    accelerate_with_empty_buffers,
    from_pretrained,
]

each_route = pytest.mark.parametrize(
    "load",
    [pytest.param(route, id=route.__name__) for route in _ROUTES]
    + [pytest.param(_inside_a_parent(route), id=f"{route.__name__}-nested") for route in _ROUTES],
)
"""Gives a test ``load(build, saved, folder)``. Use ``nan_filled_allocations`` with it."""
