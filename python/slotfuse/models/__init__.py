"""The three research models, rebuilt on the fused ops."""
