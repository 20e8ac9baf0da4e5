"""Fused softmax and cross-entropy. The public names are in `torchops`."""
