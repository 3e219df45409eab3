"""Objects that 0.1.0 pickled whole find their classes."""

import pickle

import pytest
import torch

import slotfuse
from slotfuse.models.small_transformer import SmallTransformer, SmallTransformerConfig


def graph():
    return slotfuse.knn_graph(torch.randn(1, 5, 3), 2)


def block():
    return SmallTransformer(SmallTransformerConfig(4, 4, 1, 1, 4, 4)).blocks[0]


@pytest.mark.parametrize(
    ("make", "old_name"),
    [(graph, b"slotfuse.graph\nGraph"), (block, b"slotfuse.models.small_transformer\n_Block")],
)
def test_a_class_that_has_moved_is_found_under_its_old_name(make, old_name):
    cls, saved = type(make()), pickle.dumps(make(), protocol=2)
    name = f"{cls.__module__}\n{cls.__name__}".encode()
    assert name in saved
    assert type(pickle.loads(saved.replace(name, old_name))) is cls
