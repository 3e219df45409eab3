"""Wrapped language models, and loops over `step` that run on the original too."""

import torch
import torch.nn.functional as F
from small_models import scrambled, small_n_transformer

from slotfuse.models import n_transformer


def wrapped(family="gpt2", **changes):
    """A fresh coupler around a tiny random model of transformers, whose head is tied."""
    import transformers

    sizes = {
        "vocab_size": small_n_transformer.sizes["vocab_size"],
        "hidden_size": small_n_transformer.sizes["d"],
        "num_hidden_layers": 1,
    }
    sizes |= {"num_attention_heads": 2, "intermediate_size": 8, "max_position_embeddings": 16}
    config = transformers.AutoConfig.for_model(
        family, **sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=True
    )
    lm = n_transformer.HuggingFaceLM(transformers.AutoModelForCausalLM.from_config(config))
    coupler = n_transformer.NTransformerCoupler(
        n_transformer.NTCfg(**small_n_transformer.sizes | changes)
    )
    return n_transformer.NTransformersModel(lm, coupler, n_transformer.PFLosses()).eval()


def state_of(coupler, field, adjacency=None):
    adjacency = coupler.rebuild_graph(field) if adjacency is None else adjacency
    return {"F": field, "A": adjacency, "g": coupler.ime(field)}


def run_steps(model, tokens, field, adjacency=None):
    """All that `step` returns for each token, and a loss on what has gradients."""
    state, seen = state_of(model.coupler, field, adjacency), {}
    hidden, logits = model.lm(tokens)
    for t in range(tokens.shape[1]):
        state, gated, logs = model.coupler.step(state, hidden[:, t], logits[:, t])
        seen |= {f"{t} {name}": x for name, x in (state | {"logits": gated}).items()}
        seen |= {f"{t} log {name}": x for name, x in logs.items()}
    entries = torch.cat([x.flatten() for x in seen.values() if x.requires_grad])
    loss = entries @ (0.5 + scrambled(0, len(entries)).to(entries))
    return {name: x.detach() for name, x in seen.items()}, loss


def plain_forward(model, tokens, targets, field):
    """The logits and the two losses by their definitions, from `step` on one sample at a time."""
    coupler, tau, rows, field_losses = model.coupler, model.coupler.cfg.nti_tau, [], []
    for hidden, base, start in zip(*model.lm(tokens), field, strict=True):
        state, logits, summaries = state_of(coupler, start[None]), [], []
        for h_t, z_t in zip(hidden, base, strict=True):
            state, gated, _ = coupler.step(state, h_t[None], z_t[None])
            logits.append(gated[0])
            summaries.append(state["Gamma"][0])
        if len(hidden) >= tau:
            segment = hidden[None, -tau:], torch.stack(summaries[-tau:])[None]
            logits[-1] = logits[-1] + coupler.segment_update(*segment)[0]
        rows.append(torch.stack(logits))

        nodes, (i, j) = state["F"][0], state["A"][0].nonzero().T
        variation = (nodes[i] - nodes[j]).norm(dim=-1).sum() / len(nodes) ** 2
        pull = coupler.adapter_out(hidden[None, -1])[0].mean(0)
        field_losses.append((variation + 1 - F.cosine_similarity(pull, nodes.mean(0), dim=0)) / 2)
    logits = torch.stack(rows)
    return (
        logits,
        F.cross_entropy(logits.transpose(1, 2), targets),
        torch.stack(field_losses).mean(),
    )


def abridged(gradients):
    """At most 64 entries of each, evenly spaced."""
    return {name: x.flatten()[:: x.numel() // 64 + 1].clone() for name, x in gradients.items()}
