"""What the kernels are compared with: the plain-torch lattice, and the Gaussian itself."""

import torch

from torchops.lattice import _geometry, _reference


def gaussian_filter(data, pos, normalize=False, query=None):
    """The exact sum over all pairs, in float64."""
    query = pos if query is None else query
    sources = pos.double().flatten(2).unsqueeze(2)
    blocks = []
    for targets in query.double().flatten(2).split(max(1, 2**19 // sources.shape[-1]), dim=2):
        kernel = torch.exp(-(targets.unsqueeze(3) - sources).square().sum(1) / 2)
        if normalize:
            kernel = kernel / kernel.sum(-1, keepdim=True)
        blocks.append(data.double().flatten(2) @ kernel.mT)
    return torch.cat(blocks, dim=2).unflatten(2, query.shape[2:])


def plain_structure(pos, mask=None, query=None, query_mask=None, offset=True):
    query = None if query is None else query.double()
    return _reference.build(pos.double(), mask, query, query_mask, offset, "pos")


def plain_filter(data, pos, normalize=False, *, transpose=False, **options):
    """The plain-torch lattice in float64, differentiated by torch's own autograd."""
    scale = _geometry.gaussian_scale(pos.shape[1])
    lattice = plain_structure(pos, **options).lattice(pos, options.get("query"), scale, False)
    route = lattice.route(torch.float64)
    return _reference.filter(
        data.double(), route.adjoint() if transpose else route, normalize
    ).output


def plain_vertex_count(pos, **options):
    return len(plain_structure(pos, **options).neighbors) // (2 * (pos.shape[1] + 1)) - 1


def relative_error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


def pixel_grid(*shape):
    axes = [torch.arange(length, dtype=torch.float64) for length in shape]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))[None]
