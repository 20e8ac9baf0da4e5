"""Trains a digit classifier with the fused loss, and with a centre loss beside it.

A centre loss (Wen et al., 2016) pulls each feature towards a learned centre of its class. It should
only nudge the features, while the centres follow them quickly. `ScaledCriterion` gives the two
gradients their own scales, and the loss that gets logged stays the true mean squared distance.
"""

from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import torchops

CLASSES = 10
FEATURES = 16
EPOCHS = 40


class CentreLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.zeros(CLASSES, FEATURES))

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        return (features - self.centres[labels]).square().sum(1).mean()


def spread(features: Tensor, labels: Tensor) -> float:
    """The share of the features' variance that lies within classes."""
    means = torch.stack([features[labels == label].mean(0) for label in range(CLASSES)])
    within = (features - means[labels]).square().sum()
    return float(within / (features - features.mean(0)).square().sum())


def train_and_test(
    cross_entropy: Callable[[Tensor, Tensor], Tensor], centre_loss: nn.Module | None = None
) -> tuple[float, float]:
    digits = load_digits()
    images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
    torch.manual_seed(0)
    train, test = torch.randperm(len(images)).split([1200, len(images) - 1200])
    encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, FEATURES))
    classifier = nn.Linear(FEATURES, CLASSES)
    trained = nn.ModuleList([encoder, classifier, centre_loss])
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.05, momentum=0.9)

    for _ in range(EPOCHS):
        for batch in train[torch.randperm(len(train))].split(60):
            features = encoder(images[batch])
            loss = cross_entropy(classifier(features), labels[batch])
            if centre_loss is not None:
                loss = loss + centre_loss(features, labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    with torch.no_grad():
        features = encoder(images[test])
        accuracy = (classifier(features).argmax(1) == labels[test]).float().mean()
    return float(accuracy), spread(features, labels[test])


def main() -> None:
    centre_loss = torchops.ScaledCriterion(CentreLoss(), grad_scale=0.02, param_grad_scale=1.0)
    runs = {
        "torch's cross-entropy": (nn.CrossEntropyLoss(),),
        "fused cross-entropy": (torchops.CrossEntropyLoss(),),
        "fused, with a centre loss": (torchops.CrossEntropyLoss(), centre_loss),
    }
    print(f"{'':28}{'test accuracy':>14}{'variance within classes':>26}")
    for name, losses in runs.items():
        accuracy, within = train_and_test(*losses)
        print(f"{name:28}{accuracy:14.1%}{within:26.1%}")


if __name__ == "__main__":
    main()
