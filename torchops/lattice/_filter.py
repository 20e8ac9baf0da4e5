"""The permutohedral filter as a function, a Module and an autograd Function."""

from typing import Any

from torch import Tensor, nn

from torchops._checks import check_choice, check_flag
from torchops._harness import PublicFunction, modes
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._sums.arguments import check_data
from torchops._sums.shapes import is_channels_last
from torchops.lattice._arguments import check_limits
from torchops.lattice._build import POS_GRAD_CHOICES, build_lattice, locatable, locate
from torchops.lattice._built import Filtered, Located
from torchops.lattice._filter_operator import Filter, filter_on, lattice_filter
from torchops.lattice._geometry import gaussian_scale


def permutohedral_filter(
    data: Tensor,
    pos: Tensor,
    normalize: bool = False,
    *,
    mask: Tensor | None = None,
    query: Tensor | None = None,
    query_mask: Tensor | None = None,
    pos_grad: str = "exact",
) -> Tensor:
    """Approximates ``out_i = sum_j exp(-|pos_i - pos_j|^2 / 2) * data_j`` in linear time.

    Args:
        data: ``(B, C, *S)`` with one or more spatial axes; float32, float64, float16 or bfloat16.
        pos: ``(B, D, *S)``, or ``(1, D, *S)`` to share one lattice over the batch, in units of the
            Gaussian's sigma. ``D`` is 1 to 32.
        normalize: Divides by the same sum over ones. Where no point is in reach, the result is 0.
        mask: bool ``(B, *S)``. A False point is absent, whatever its data and position hold: it
            changes no other output, and its own output and gradients are 0.
        query: ``(B, D, *Q)``: reads the result at these positions instead. Queries add vertices to
            the lattice, so a value depends on the other queries: slightly, if points are dense.
        query_mask: bool ``(B, *Q)``, which does for queries what ``mask`` does for points.
        pos_grad: ``"exact"`` differentiates what is computed. ``"smooth"`` uses the true
            Gaussian's formula, and so follows its derivatives more closely.

    Returns:
        ``(B, C, *S)``, or ``(B, C, *Q)`` with ``query``, in the dtype and layout of ``data``.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices do not match, an unmasked position is NaN, infinite or beyond
            1e11, or ``B * (points + queries) * (D + 1)`` is about 2^31 or more.

    Examples:
        >>> pos = torch.tensor([[[0.0, 0.1, 50.0]]])
        >>> data = torch.tensor([[[1.0, 3.0, 7.0]]])
        >>> torchops.permutohedral_filter(data, pos, normalize=True).round()
        tensor([[[2., 2., 7.]]])
    """
    if has_subclass(data, pos, mask, query, query_mask):
        return call_on_subclasses(permutohedral_filter, locals())
    check_data(data, pos, normalize, mask=mask, query=query, query_mask=query_mask)
    return filter_on(build_lattice(pos, mask, query, query_mask, pos_grad), data, normalize)


class PermutohedralFilter(nn.Module):
    """`permutohedral_filter` as a Module, without parameters.

    A call takes ``data``, ``(B, C, *S)``, and ``pos``, ``(B or 1, D, *S)``. Its other arguments,
    its result and its errors are the function's.

    Examples:
        >>> smooth = torchops.PermutohedralFilter(normalize=True)
        >>> smooth(torch.rand(2, 3, 100), torch.randn(2, 4, 100)).shape
        torch.Size([2, 3, 100])
    """

    def __init__(self, normalize: bool = False, *, pos_grad: str = "exact") -> None:
        super().__init__()
        check_flag("normalize", normalize)
        check_choice("pos_grad", pos_grad, POS_GRAD_CHOICES)
        self.normalize = normalize
        self.pos_grad = pos_grad

    def forward(
        self,
        data: Tensor,
        pos: Tensor,
        *,
        mask: Tensor | None = None,
        query: Tensor | None = None,
        query_mask: Tensor | None = None,
    ) -> Tensor:
        return permutohedral_filter(
            data,
            pos,
            self.normalize,
            mask=mask,
            query=query,
            query_mask=query_mask,
            pos_grad=self.pos_grad,
        )

    def extra_repr(self) -> str:
        return f"normalize={self.normalize}, pos_grad={self.pos_grad!r}"


class PermutohedralFunction(PublicFunction):
    """`permutohedral_filter` as a Function: ``apply(data, pos, normalize)``.

    ``data`` is ``(B, C, *S)`` and ``pos`` is ``(B or 1, D, *S)``. The output, ``(B, C, *S)``, is
    its first result. The others are private. It raises as the function does.

    Examples:
        >>> data = torch.rand(1, 2, 6, dtype=torch.float64, requires_grad=True)
        >>> pos = torch.rand(1, 3, 6, dtype=torch.float64, requires_grad=True)
        >>> apply = torchops.PermutohedralFunction.apply
        >>> torch.autograd.gradcheck(lambda *inputs: apply(*inputs, True)[0], (data, pos))
        True
    """

    operator = lattice_filter
    places = (0, 1, -1, -1)

    @staticmethod
    def forward(data: Tensor, pos: Tensor, normalize: bool = False) -> Any:
        check_data(data, pos, normalize)
        check_limits("pos", pos.shape)
        modes.fix_in_trace(pos, axes=[1])
        located = locate(locatable(pos))
        return *lattice_filter.outputs(_filter_inputs(data, pos, normalize, located)), *located

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        data, pos, normalize = inputs
        located = Located(*output[len(Filtered._fields) :])
        PermutohedralFunction.save_all(ctx, _filter_inputs(data, pos, normalize, located), output)


def _filter_inputs(data: Tensor, pos: Tensor, normalize: bool, located: Located) -> Filter.Inputs:
    lattice = located.lattice(pos, None, gaussian_scale(int(pos.shape[1])), smooth=False)
    keep_tables = pos.requires_grad and not modes.is_jit_traced()
    return Filter.Inputs(data, lattice, bool(normalize), is_channels_last(data), keep_tables)
