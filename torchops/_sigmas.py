"""Keeps sigmas in a Module, learned or not."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchops._numerics import compute_dtype
from torchops._scales import Scales, checked_scales


class Sigma:
    """A Module's sigma. A learned one is the parameter `log_<name>`, so that it stays positive.

    One that was never given is None.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if module is None:
            return self
        logarithm = getattr(module, f"log_{self.name}", None)
        if logarithm is None:
            return getattr(module, f"_{self.name}", None)
        logarithm = logarithm.to(compute_dtype(logarithm))
        # An infinite sigma ignores its axis; unmasked, its gradient would be 0 times infinity.
        return logarithm.masked_fill(logarithm == math.inf, math.inf).exp()

    def __set__(self, module: nn.Module, sigma: Scales) -> None:
        logarithm = getattr(module, f"log_{self.name}", None)
        if logarithm is None:
            register_sigma(module, self.name, sigma, learnable=False)
            return
        if isinstance(sigma, nn.Parameter):  # A copy of its values would leave it untrained.
            raise TypeError(
                f"{self.name} is learned as log_{self.name}, so it takes numbers or a plain "
                f"tensor, got a Parameter; assign a Parameter of logarithms to log_{self.name}"
            )
        values = _checked_sigma(self.name, sigma)
        values = _logarithm(torch.as_tensor(values, dtype=compute_dtype(logarithm)))
        if values.numel() not in (1, logarithm.numel()):
            raise ValueError(
                f"{self.name} is learned as {logarithm.numel()} value(s), so it cannot be set to "
                f"{values.numel()}; give the constructor that many"
            )
        logarithm.detach().copy_(values.reshape(() if values.numel() == 1 else logarithm.shape))


class ModuleWithSigmas(nn.Module):
    """Hands every assignment to its `Sigma`; torch would register a Parameter or Buffer itself."""

    def __setattr__(self, name: str, value: Any) -> None:
        sigma = getattr(type(self), name, None)
        if isinstance(sigma, Sigma):
            sigma.__set__(self, value)
        else:
            super().__setattr__(name, value)


def _checked_sigma(name: str, sigma: Scales) -> float | tuple[float, ...] | Tensor:
    if isinstance(sigma, (list, tuple)) and any(isinstance(value, Tensor) for value in sigma):
        raise TypeError(f"{name} must be numbers or one tensor in a Module, got a list of tensors")
    values = checked_scales(name, sigma)
    if isinstance(values, Tensor) and not values.is_meta and not (values > 0).all():
        raise ValueError(f"{name} must be positive, got {values.tolist()}")
    return values


def _logarithm(values: Any) -> Tensor:
    return (torch.as_tensor(values).detach() * 1.0).log()


def check_initial_value(name: str, value: Any) -> None:
    if isinstance(value, nn.Parameter):
        raise TypeError(
            f"{name} is a Parameter, which would never be trained, as learnable=True makes its own "
            f"from the values; pass {name}.detach() for that, or learnable=False to train this one"
        )


def register_sigma(module: nn.Module, name: str, sigma: Scales, learnable: bool) -> None:
    values = _checked_sigma(name, sigma)
    if learnable:
        check_initial_value(name, sigma)
        module.register_parameter(f"log_{name}", nn.Parameter(_logarithm(values)))
    else:
        keep_as_given(module, f"_{name}", values)


def keep_as_given(module: nn.Module, name: str, value: Any) -> None:
    """A tensor follows the Module to other devices, and a Parameter stays one."""
    if hasattr(module, name):
        delattr(module, name)
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        module.register_buffer(name, value)
    else:
        setattr(module, name, value)


def describe(scales: Scales) -> str:
    values = torch.as_tensor(scales)
    if values.is_meta or values.dim() > 1:
        return "..."
    text = ", ".join(f"{value:.4g}" for value in values.reshape(-1).tolist())
    return text if values.numel() == 1 else f"({text})"
