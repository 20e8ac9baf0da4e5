"""Adapts a digit classifier to a domain without labels, by reversing a gradient.

The source domain is clean digits, and the target is other digits on a striped background. A critic
learns to tell the domains apart from the features. `scale_grad` hands the encoder the opposite
gradient, so it learns features that do not show the stripes (Ganin and Lempitsky, 2015).
"""

import statistics

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import torchops

STEPS = 1000
BATCH = 64
SEEDS = 3


def with_stripes(images: Tensor) -> Tensor:
    stripes = (torch.arange(8) % 2).repeat(8)
    return images + stripes * (1 + torch.rand(len(images), 1))


def train_and_test(strength: float, seed: int) -> tuple[float, float]:
    """Returns the accuracy on unseen digits of each domain."""
    digits = load_digits()
    images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
    torch.manual_seed(seed)
    source, target, test = torch.randperm(len(images)).chunk(3)
    unlabelled = with_stripes(images[target])
    encoder = nn.Sequential(nn.Linear(64, 48), nn.ReLU())
    classifier = nn.Linear(48, 10)
    critic = nn.Sequential(nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 2))
    trained = nn.ModuleList([encoder, classifier, critic])
    # With momentum, the encoder and the critic would chase each other in circles.
    optimizer = torch.optim.SGD(trained.parameters(), lr=0.2)
    domains = torch.arange(2).repeat_interleave(BATCH)

    for step in range(STEPS):
        batch = source[torch.randint(len(source), (BATCH,))]
        others = unlabelled[torch.randint(len(unlabelled), (BATCH,))]
        features = encoder(torch.cat([images[batch], others]))
        # The reversal starts gently, while the critic knows nothing yet.
        reversed_features = torchops.scale_grad(features, -strength * min(4 * step / STEPS, 1))
        loss = torchops.cross_entropy(classifier(features[:BATCH]), labels[batch])
        loss = loss + torchops.cross_entropy(critic(reversed_features), domains)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def accuracy(inputs: Tensor) -> float:
        return float((classifier(encoder(inputs)).argmax(1) == labels[test]).float().mean())

    return accuracy(images[test]), accuracy(with_stripes(images[test]))


def main() -> None:
    print(f"{f'accuracy, mean of {SEEDS} seeds':28}{'clean':>8}{'striped':>9}")
    for name, strength in (("source labels alone", 0.0), ("with gradient reversal", 0.1)):
        results = [train_and_test(strength, seed) for seed in range(SEEDS)]
        clean, striped = map(statistics.mean, zip(*results, strict=True))
        print(f"{name:28}{clean:8.1%}{striped:9.1%}")


if __name__ == "__main__":
    main()
