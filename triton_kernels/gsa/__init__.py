"""Kernels for `gated_slot_attention`, in chunks of C tokens and without building the slots.

Each slot decays by a scalar, so token t reads in slot m, for keys and values alike,

    read_decay[t, m] * S[m]  +  sum over visible j of  weight[t, j, m] * token[j]

where S is the state at the chunk's start. `decay` factors the weights so that all of this is small
matrix products, `reads` forms those products, and `forward` and `backward` hold the kernels.
A program serves one chunk and one key/value head.
"""
