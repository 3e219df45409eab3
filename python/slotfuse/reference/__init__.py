"""Plain PyTorch for each op: the fallback on any device. Arguments arrive checked."""
