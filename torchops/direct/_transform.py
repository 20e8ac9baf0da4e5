"""`gauss_transform`."""

import torch
from torch import Tensor

from torchops._harness import modes
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._numerics import compute_dtype, widest_dtype
from torchops._sums.arguments import check_data, count_items
from torchops.direct._cloud import check_point_count, cloud_points, sum_over
from torchops.direct._cloud_kernels import Cloud
from torchops.direct._reach import cloud_reach

# Beyond this squared distance, float32 would round a weight by more than about 3e-5 of itself.
_FAR = 512.0


def _sum_at_queries(cloud: Cloud, data: Tensor) -> Tensor:
    # Beyond this squared distance even the nearest source's weight is 0.
    cloud = cloud.from_nearest(limit=1500.0 if cloud.source.pos.dtype == torch.float64 else 210.0)
    assert cloud.target.shifts is not None
    nearest_weight = torch.exp(-cloud.target.shifts / 2)
    reached = cloud.towards(cloud.target.only(nearest_weight > 0))
    return sum_over(reached, data, False) * nearest_weight[:, None]


def _mean_at_queries(cloud: Cloud, data: Tensor) -> Tensor:
    if cloud.source.pos.dtype == widest_dtype(data):
        return sum_over(cloud.from_nearest(), data, True)
    cloud = cloud.from_nearest(limit=_FAR)
    assert cloud.target.shifts is not None
    is_far = cloud.target.shifts >= _FAR
    if modes.is_readable(is_far) and not is_far.any():
        return sum_over(cloud, data, True)
    near = sum_over(cloud.towards(cloud.target.only(~is_far)), data, True)
    far = cloud.towards(cloud.target.only(is_far)).to(torch.float64).from_nearest()
    return near + sum_over(far, data, True).to(near.dtype)


def gauss_transform(
    data: Tensor,
    pos: Tensor,
    normalize: bool = False,
    *,
    mask: Tensor | None = None,
    query: Tensor | None = None,
    query_mask: Tensor | None = None,
) -> Tensor:
    """Computes ``out_i = sum_j exp(-|pos_i - pos_j|^2 / 2) * data_j``, pair by pair.

    Unlike `permutohedral_filter`, it is accurate in any number of dimensions and symmetric.
    Pairs that are too far apart to count are skipped, so its time follows the number of
    neighbours, and its memory the number of points.

    Args:
        data: ``(B, C, *S)`` with one or more spatial axes; float32, float64, float16 or bfloat16.
        pos: ``(B, D, *S)``, or ``(1, D, *S)`` to share the weights over the batch, in units of the
            Gaussian's sigma.
        normalize: Divides by the same sum over ones. That is a weighted mean however far away the
            points are, and 0 only for a batch item that has none.
        mask: bool ``(B, *S)``. A False point is absent, whatever its data and position hold: it
            changes no other output, and its own output and gradients are 0.
        query: ``(B, D, *Q)``: sums at these positions instead. No query affects another.
        query_mask: bool ``(B, *Q)``, which does for queries what ``mask`` does for points.

    Returns:
        ``(B, C, *S)``, or ``(B, C, *Q)`` with ``query``, in the dtype and layout of ``data``.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices do not match, an unmasked position is NaN, infinite or beyond
            1e11, or ``B * points`` or ``B * queries`` is about 2^31 or more.

    Examples:
        >>> pos, query = torch.tensor([[[0.0, 1.0]]]), torch.tensor([[[0.0, 1000.0]]])
        >>> data = torch.tensor([[[1.0, 3.0]]])
        >>> torchops.gauss_transform(data, pos)
        tensor([[[2.8196, 3.6065]]])
        >>> torchops.gauss_transform(data, pos, normalize=True, query=query)
        tensor([[[1.7551, 3.0000]]])
    """
    if has_subclass(data, pos, mask, query, query_mask):
        return call_on_subclasses(gauss_transform, locals())
    check_data(data, pos, normalize, mask=mask, query=query, query_mask=query_mask)
    if pos.shape[1] == 0:
        raise ValueError(f"pos must have at least 1 channel (D), got shape {tuple(pos.shape)}")
    items = count_items(pos, mask, query, query_mask, "pos")
    read_at = pos if query is None else query
    check_point_count("pos", items, pos)
    check_point_count("query", items, read_at)
    dtype = compute_dtype(data, pos, query)
    source = cloud_points("pos", pos.to(dtype), mask, items)
    if query is None:
        output = sum_over(Cloud(source, source, cloud_reach(dtype)), data, bool(normalize))
    else:
        target = cloud_points("query", query.to(dtype), query_mask, items)
        at_queries = _mean_at_queries if normalize else _sum_at_queries
        output = at_queries(Cloud(source, target, cloud_reach(dtype)), data)
    return output.reshape(*data.shape[:2], *read_at.shape[2:]).to(data.dtype)
