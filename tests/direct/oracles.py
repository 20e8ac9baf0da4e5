"""Dense matrices of all pairs in float64, differentiated by torch's own autograd."""

import math

import torch

from tests.lattice.oracles import pixel_grid


def squared_distances(targets, sources):
    """(B, targets, sources), from (B, D, *S) each."""
    differences = targets.double().flatten(2)[..., None] - sources.double().flatten(2)[:, :, None]
    return differences.square().sum(1)


def rows(values, count):
    """A sigma in any of its forms, as (B or 1, count)."""
    values = torch.as_tensor(values, dtype=torch.float64)
    return (values if values.dim() == 2 else values.view(1, -1)).expand(-1, count)


def scaled(features, sigmas):
    sigmas = rows(sigmas, features.shape[1]).to(features.device)
    return features.double().flatten(2) / sigmas[..., None]


def window_matrix(guide, sigma_spatial, sigma_color, spacing=1.0, mask=None):
    """(B, N, N): the Gaussian within the window that docs/filter.md defines."""
    axes = guide.dim() - 2
    widths = rows(sigma_spatial, axes).to(guide.device) / rows(spacing, axes).to(guide.device)
    grid = scaled(pixel_grid(*guide.shape[2:]).to(guide.device), widths)
    colors = scaled(guide if mask is None else torch.where(mask[:, None], guide, 0), sigma_color)
    spatial = squared_distances(grid, grid)
    if guide.shape[1]:
        nearest = widths.amax(1)[:, None, None] ** -2
        inside = spatial <= math.pi**2 + 4 * axes / 3 + (nearest - 1).clamp(min=0)
    else:
        inside = ((grid[..., None] - grid[:, :, None]).abs() <= math.pi * math.sqrt(1.5)).all(1)
    if mask is not None:
        inside = inside & mask.flatten(1)[:, None] & mask.flatten(1)[..., None]
    return torch.exp(-(spatial + squared_distances(colors, colors)) / 2) * inside


def window_filter(data, guide, *, sigma_spatial, sigma_color, spacing=1.0, mask=None):
    matrix = window_matrix(guide, sigma_spatial, sigma_color, spacing, mask)
    matrix = matrix / matrix.sum(2, keepdim=True).clamp(min=0.5)
    values = data if mask is None else torch.where(mask[:, None], data, 0)
    return (values.double().flatten(2) @ matrix.mT).view(data.shape)


def true_transform(data, pos, normalize=False, *, mask=None, query=None, query_mask=None):
    def kept(values, present):
        return values if present is None else torch.where(present[:, None], values, 0)

    if query is None:
        query, query_mask = pos, mask
    exponents = -squared_distances(kept(query, query_mask), kept(pos, mask)) / 2
    if mask is not None:
        exponents = torch.where(mask.flatten(1)[:, None], exponents, -1e300)
    weights = exponents.softmax(2) if normalize else exponents.exp()
    sums = kept(data, mask).double().flatten(2) @ weights.mT
    return kept(sums.unflatten(2, query.shape[2:]), query_mask)


def true_bilateral(image, sigma_spatial, sigma_color):
    """A 2-D image's, with every pair within 6 sigma."""
    radius = math.ceil(6 * float(torch.as_tensor(sigma_spatial).detach()))
    (height, width), image = image.shape[2:], image.double()
    values = torch.cat([image, torch.ones_like(image[:, :1])], dim=1)
    padded, sums = torch.nn.functional.pad(values, [radius] * 4), 0
    columns = torch.arange(-radius, radius + 1, device=image.device)
    for row in range(max(-radius, 1 - height), min(radius, height - 1) + 1):
        others = padded[:, :, radius + row :][:, :, :height].unfold(3, 2 * radius + 1, 1)
        colors = (others[:, :-1] - image[..., None]).square().sum(1, keepdim=True)
        exponents = (row**2 + columns**2).double() / sigma_spatial**2 + colors / sigma_color**2
        sums = sums + (torch.exp(-exponents / 2) * others).sum(4)
    return (sums[:, :-1] / sums[:, -1:])[..., :width]


def with_gradients(function, tensors):
    """The result, and the gradient of a fixed mixture of it in each tensor."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    mixture = torch.arange(output.numel(), device=output.device).double().sin().view(output.shape)
    return output, *torch.autograd.grad(
        output, leaves, mixture.to(output.dtype), materialize_grads=True
    )
