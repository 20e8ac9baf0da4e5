"""The `autograd.Function`s that run a `Differentiable`'s rules."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchops._harness import memory, modes, private


def _save(operator: Any, ctx: Any, saved: Any) -> Any:
    """Returns the tensors."""
    tensors, ctx.others = operator.saved_layout.split(saved)
    # With no tensor to free, backward may run again, as that of torch's operators may.
    ctx.blanks = tensors if tensors[-1] is None and all(t is None for t in tensors) else ()
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    return tensors


def _gradients(operator: Any, ctx: Any, upstream: Tensor | None, wanted: Sequence[bool]) -> Any:
    """One for each differentiable input."""
    if upstream is None:
        return [None] * len(wanted)
    tensors, others, join = ctx.blanks or ctx.saved_tensors, ctx.others, operator.saved_layout.join
    if operator.fused_backward is not None and not modes.may_differentiate():
        may_overwrite = operator.overwrites and memory.is_last_backward(upstream)
        if may_overwrite:
            ctx.others = None  # Were it not the last after all, the next would fail, not be wrong.
        gradients = operator.fused_backward(join(tensors, others), upstream, wanted, may_overwrite)
        if gradients is not None:
            return gradients
    if modes.is_plain():  # A finished transform's wrappers would hide which need a gradient.
        tensors = [
            None if tensor is None else torch.func.debug_unwrap(tensor) for tensor in tensors
        ]
    return operator.backward(join(tensors, others), upstream, wanted)


def _wanted_at(places: Sequence[int], ctx: Any) -> list[bool]:
    return [place >= 0 and ctx.needs_input_grad[place] for place in places]


def _gradients_at(places: Sequence[int], operator: Any, ctx: Any, upstream: Tensor | None) -> Any:
    """One for each of `apply`'s arguments."""
    gradients = _gradients(operator, ctx, upstream, _wanted_at(places, ctx))
    by_place, needs = dict(zip(places, gradients, strict=True)), enumerate(ctx.needs_input_grad)
    return tuple(by_place.get(place) if is_needed else None for place, is_needed in needs)


def eager_function(operator: Any) -> Any:
    """For plain calls: it takes the differentiable tensors, and then all the inputs as one value.

    It has no `setup_context`, with which `apply` would spend most of its time binding arguments.
    """

    def forward(ctx: Any, *arguments: Any) -> Any:
        inputs = arguments[-1]
        outputs = operator.compute(inputs)
        _save(operator, ctx, operator.save(inputs, outputs, ctx.needs_input_grad[:-1]))
        return outputs if operator.output_layout is None else outputs[0]

    def backward(ctx: Any, upstream: Tensor | None) -> Any:
        return *_gradients(operator, ctx, upstream, ctx.needs_input_grad[:-1]), None

    return _named_after(operator, torch.autograd.Function, forward, backward)


def _named_after(operator: Any, base: type, /, *rules: Any, **attributes: Any) -> Any:
    """`grad_fn` shows that name. Compiled autograd takes only a static `backward`."""
    methods = {rule.__name__: staticmethod(rule) for rule in rules}
    return type(type(operator).__name__, (base,), {**methods, **attributes})


class _TransformableFunction(torch.autograd.Function):
    """It returns all the outputs, as `torch.func` can save nothing else."""

    generate_vmap_rule = True
    operator: ClassVar[Any]
    places: ClassVar[Sequence[int]]  # of the differentiable inputs among `apply`'s arguments

    @classmethod
    def save_all(cls, ctx: Any, inputs: Any, outputs: Any) -> None:
        operator, is_transformed = cls.operator, modes.is_transformed()
        ctx.unused = 0 if isinstance(outputs, Tensor) else len(outputs) - 1
        if ctx.unused:
            ctx.mark_non_differentiable(*outputs[1:])
        wanted = [True] * len(cls.places) if is_transformed else _wanted_at(cls.places, ctx)
        saved = operator.save(inputs, operator.named(outputs), wanted)
        ctx.save_for_forward(*_save(operator, ctx, saved))

    @classmethod
    def backward(cls, ctx: Any, upstream: Tensor | None, *_: None) -> Any:
        return _gradients_at(cls.places, cls.operator, ctx, upstream)

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Tensor | None) -> Any:
        # torch takes a Function's tangent for a constant at an outer forward level.
        if private.transforms().count("Jvp") > 1:
            raise NotImplementedError(
                "torchops cannot nest forward mode in forward mode, as jacfwd(jacfwd(f)) does; "
                "use torch.func.hessian or jacrev(jacfwd(f))"
            )
        own = [tangents[place] if place >= 0 else None for place in cls.places]
        saved = cls.operator.saved_layout.join(ctx.saved_tensors, ctx.others)
        tangent = cls.operator.tangent(saved, *own)
        return (tangent, *[None] * ctx.unused) if ctx.unused else tangent


def flat_function(operator: Any) -> Any:
    """For every other call: it takes the operator's own arguments."""

    def forward(*flat: Any) -> Any:
        return operator.run_below_autograd(flat)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        made.save_all(ctx, operator.layout.unflatten(inputs), output)

    def backward(ctx: Any, upstream: Tensor | None, *_: None) -> Any:
        return _gradients_at(operator.places, operator, ctx, upstream)

    rules = forward, setup_context, backward
    made: Any = _named_after(
        operator, _TransformableFunction, *rules, operator=operator, places=operator.places
    )
    return made


class _OrdinaryClass(torch.autograd.function.FunctionMeta):
    """With it Dynamo follows `apply`, where it would refuse a Function that has a `jvp`."""


class PublicFunction(_TransformableFunction, metaclass=_OrdinaryClass):
    """One that users call. Its `forward` calls `operator`, and its `setup_context` `save_all`.

    A place of -1 stands for a differentiable input that it does not take.
    """

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        # A graph gets the operator, which has the same rules, unless a subclass has its own.
        if modes.is_recorded() and cls.__base__ is PublicFunction:
            return cls.forward(*args, **kwargs)
        return modes.uncompiled(_apply)(cls, args, kwargs)


def _apply(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    base: Any = super(PublicFunction, function)
    return base.apply(*args, **kwargs)
