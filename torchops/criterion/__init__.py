"""Scaling gradients. Other features import only this name."""

from torchops.criterion._scale_grad import scale_grad

__all__ = ["scale_grad"]
