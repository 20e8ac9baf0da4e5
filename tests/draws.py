"""Gives another device the CPU's random numbers, as the tests' bounds were set for those."""

import warnings
from functools import partial

import torch


def _draw(method, tensor, *args, **kwargs):
    on_cpu = torch.empty_like(tensor, device="cpu")
    return tensor.copy_(getattr(on_cpu, method)(*args, **kwargs))


def draw_on_the_cpu(dispatch_key):
    """For the life of the library that is returned. `randn`, `rand` and `randint` call these."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in ("normal_", "uniform_", "random_.from"):
            draw = partial(_draw, name.removesuffix(".from"))
            library.impl(name, draw, dispatch_key, allow_override=True)
    return library
