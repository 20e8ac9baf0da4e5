"""Keeps the inference path of torch's attention layers, which a `TorchFunctionMode` turns off.

That path rounds otherwise, and gives zeros for padding. For the length of a call, a layer that may
take it counts as one operator, within which no mode is active.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from torchops._harness import modes

_LAYERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

_lock = threading.Lock()
_calls: Counter[int] = Counter()  # by the layer's id


def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    learns = modes.records_gradients() and any(p.requires_grad for p in layer.parameters())
    if not (learns or modes.is_compiled()) and has_torch_function_unary(None):
        return handle_torch_function(forward, (), layer, *args, **kwargs)
    return type(layer).forward(layer, *args, **kwargs)


@contextmanager
def inference_paths_kept(modules: Iterable[nn.Module]) -> Iterator[None]:
    layers = [module for module in modules if isinstance(module, _LAYERS) and not module.training]
    with _lock:
        layers = [layer for layer in layers if id(layer) in _calls or "forward" not in vars(layer)]
        for layer in layers:
            _calls[id(layer)] += 1
            vars(layer)["forward"] = MethodType(forward, layer)
    try:
        yield
    finally:
        with _lock:
            for layer in layers:
                _calls[id(layer)] -= 1
                if not _calls[id(layer)]:
                    del _calls[id(layer)], vars(layer)["forward"]
