"""Mean field and the loss from their definitions, on explicit kernel matrices."""

import torch

from tests.lattice.oracles import pixel_grid, plain_filter


def gaussian_matrix(pos):
    points = pos.double().flatten(2)
    return torch.exp(-(points.unsqueeze(3) - points.unsqueeze(2)).square().sum(1) / 2)


def lattice_matrix(pos):
    """(B, targets, sources): what the plain-torch lattice makes of each unit impulse."""
    impulses = torch.eye(pos[0, 0].numel(), device=pos.device).expand(len(pos), -1, -1)
    return plain_filter(impulses, pos.flatten(2)).mT


def image_positions(image, sigma_spatial, sigma_color):
    grid = pixel_grid(*image.shape[2:]).to(image.device).expand(len(image), -1, *image.shape[2:])
    return torch.cat([grid / sigma_spatial, image.double() / sigma_color], dim=1)


def matrix_mean_field(logits, terms, iterations):
    """`terms` are pairs of a kernel matrix and a compatibility."""
    scores = unary = logits.double().flatten(2)
    for _ in range(iterations):
        probabilities, scores = scores.softmax(1), unary
        for kernel, compatibility in terms:
            factor = kernel.sum(2).rsqrt()
            filtered = probabilities @ (factor.unsqueeze(2) * kernel * factor.unsqueeze(1)).mT
            values = torch.as_tensor(compatibility).to(unary)
            mixing = values if values.dim() == 2 else values.expand(len(unary[0])).diag()
            scores = scores + mixing @ filtered
    return scores.log_softmax(1).view(logits.shape)


def matrix_loss(logits, kernel):
    probabilities = logits.double().flatten(2).softmax(1)
    disagreement = 1 - probabilities.mT @ probabilities
    return ((kernel * disagreement).sum((1, 2)) / kernel.sum((1, 2))).mean()
