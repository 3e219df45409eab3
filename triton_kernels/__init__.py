"""Triton kernels and their launchers, installed as `slotfuse.triton_kernels`.

Launchers fill outputs that the op has allocated. They check nothing and know nothing of autograd.
Nothing imports this package until a kernel is launched, so slotfuse works without Triton.
"""
