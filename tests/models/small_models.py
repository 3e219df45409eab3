"""The tiny models that the tests share.

``small_cdm(n_layers=1)`` builds one, ``small_cdm.sizes`` is its config, and
``small_cdm.tokens(2, 7)`` draws tokens for it. To build the authors' model in place of ours, pass
the Python module that holds their classes first.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType

import torch
from parity import unsettle

from slotfuse.models import cdm, conveyer, n_transformer
from slotfuse.training.recipes import RECIPES


@dataclass(eq=False)
class SmallModel:
    ours: ModuleType
    build: Callable
    sizes: dict

    def __call__(self, source=None, **changes):
        return self.build(source or self.ours, self.sizes | changes)

    def tokens(self, *shape, device="cpu"):
        return torch.randint(self.sizes["vocab_size"], shape).to(device)


def _cdm(source, sizes):
    """It sets the seed, so that ours and the original get the same weights."""
    torch.manual_seed(0)
    return unsettle(source.CDMLanguageModelV2(source.CDMConfigV2(**sizes)))


def _cdm_v3(source, sizes):
    torch.manual_seed(0)
    return unsettle(source.CDMLanguageModelV3(source.CDMConfigV3(**sizes)))


def _conveyer(source, sizes):
    config = getattr(source, "ModelConfig", conveyer.ConveyerConfig)
    return unsettle(source.ConveyerDiffusionLM(config(**sizes)))


def _n_transformer(source, sizes):
    """The weights depend on their names alone, so that no recording has to hold them."""
    cfg = source.NTCfg(**{"noise_eps": 0.0} | sizes)
    lm = source.DummyDecoderOnlyLM(cfg.d, cfg.vocab_size)
    model = source.NTransformersModel(lm, source.NTransformerCoupler(cfg), source.PFLosses())
    for name, parameter in model.named_parameters():
        scale = parameter.shape[-1] ** -0.5 if parameter.dim() == 2 and "emb" not in name else 1
        parameter.detach().copy_(2 * scale * scrambled(sum(name.encode()), *parameter.shape))
    return model


_CDM = {"vocab_size": 29, "n_layers": 2, "d_model": 24, "n_heads": 4, "n_kv_heads": 2, "d_ff": 20}
_CDM |= {"K": 5, "max_len": 12, "dropout": 0.0, "entropy_reg": 0.3}
_CONVEYER = {"vocab_size": 23, "d_model": 16, "n_heads": 2, "n_layers": 2, "d_ff": 20}
_CONVEYER |= {"max_seq_len": 8, "belt_size": 7, "front_conveyer_slots": 3}
_N_TRANSFORMER = {"d": 8, "vocab_size": 11, "r_gamma": 4, "J": 12, "k": 4, "K": 3, "nti_tau": 3}

small_cdm = SmallModel(cdm, _cdm, _CDM)
small_cdm_v3 = SmallModel(cdm, _cdm_v3, _CDM | {"lbl_coeff": 0.4, "alpha_init": 0.5})
small_conveyer = SmallModel(conveyer, _conveyer, _CONVEYER)
small_n_transformer = SmallModel(n_transformer, _n_transformer, _N_TRANSFORMER)

TINY_RUN = {"width": 16, "layers": 1, "batch_size": 2, "seq_len": 16}


def byte_model(name):
    """The model over bytes that `slotfuse train <name>` builds for a `TINY_RUN`."""
    return RECIPES[name].build(replace(RECIPES[name].small, **TINY_RUN))


def scrambled(salt, *shape):
    """Values from -1 to 1 that are the same on every machine."""
    index = torch.arange(torch.Size(shape).numel()) + salt
    return ((index * index * 7919 + index * 104729) % 2003 / 1001 - 1).view(shape)
