"""Kernels for `gated_slot_attention`, which never build the slots.

Each slot decays by a scalar. So within a chunk of C tokens, token t reads in slot m, for keys and
values alike,

    rise[t, m] * (S[m]  +  sum over visible j of  written[j, m] * token[j])

where S is the state at the chunk's start. All of that is small matrix products.

A program serves one key/value head, one block of its columns, and one span of up to 256 tokens. It
walks the span chunk by chunk with the state in registers, so only the states between spans pass
through memory.

    span            where a program is, and its loads and stores
    decay           the gates as the factors `rise` and `written`
    dots            how warps share a product, and how many digits it keeps
    reads           the products with a chunk's slots
    forward         the forward kernels
    backward        the backward kernels, up to the gradient of `written`
    gate_gradients  from there to the gradients of the gates
    tiling          the rules that choose spans, blocks and warps
    launchers       the order of the launches
"""
