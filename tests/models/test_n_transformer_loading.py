"""Every usual way to build the N-Transformer without memory and then load it."""

import pytest
import torch
from loading_routes import each_route
from n_transformer_samples import wrapped
from parity import assert_all_close, unsettle
from small_models import small_n_transformer
from with_pytorch import outcome


@each_route
@pytest.mark.parametrize("build", [small_n_transformer, wrapped])
@pytest.mark.usefixtures("nan_filled_allocations")
def test_loading_gives_the_saved_model_with_its_ties(load, build, tmp_path):
    saved, tokens = unsettle(build()), small_n_transformer.tokens(2, 5)
    loaded = load(build, saved, tmp_path)
    results = [outcome(m, lambda m=m: m(tokens, targets=tokens)) for m in (loaded, saved)]
    assert_all_close(*results, 1e-6)


def test_a_model_on_the_meta_device_gives_shapes():
    tokens = small_n_transformer.tokens(2, 5, device="meta")
    with torch.device("meta"):
        model = small_n_transformer()
    assert model(tokens, targets=tokens).shape == ()
