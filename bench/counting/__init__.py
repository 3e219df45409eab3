"""Counts what a model's step would ask of a GPU, on a machine that has none.

The model runs at full size on CPU tensors whose memory is never touched. `gpu` makes the code take
the choices that it takes on a GPU, `counter` sees each operator and kernel and follows the memory,
`operators` and `extension` say what each call costs, and `works` lists what can be counted.
"""
