"""One call of each kernel, large enough to be shared among threads. Each returns its tensors."""

import torch

import torchops
from tests.logits.layouts import axes_reversed, with_gaps


class Workloads:
    """Inputs are drawn once, from `seed`, and no call changes them."""

    NAMES = (
        *("filter", "shared_lattice", "hashed_lattice", "strided_filter"),
        *("window", "smooth_lattice", "transform", "upsample"),
        *("fused_crf", "trained_crf", "crf_loss"),
        *("softmax_rows", "softmax_planes", "loss_rows", "loss_planes", "strided_loss"),
        *("token_scores", "divergence"),
    )

    def __init__(self, seed=0, side=72, device="cpu", backward=True):
        self.backward = backward
        generator = torch.Generator().manual_seed(seed)

        def uniform(*shape):
            return torch.rand(shape, generator=generator).to(device)

        self.image = uniform(2, 3, side, side)
        self.planes = uniform(2, 5, side, side) * 4
        self.rows = uniform(side, 700) * 4
        self.far_flung = uniform(1, 9, side * side // 4) * 1e6
        self.plane_labels = (uniform(2, side, side) * 5).long()
        self.row_labels = (uniform(side) * 700).long()
        self.lattice = torchops.Lattice(self.image * 9)

    def run(self, name):
        return getattr(self, name)()

    def run_all(self):
        return {name: self.run(name) for name in self.NAMES}

    def filter(self):
        def call(data, pos):
            return torchops.permutohedral_filter(data, pos, True)

        return self._with_gradients(call, self.planes, self.image * 9)

    def shared_lattice(self):
        return self._with_gradients(self.lattice.filter, self.planes)

    def hashed_lattice(self):
        return [torchops.permutohedral_filter(self.far_flung[:, :2], self.far_flung)]

    def strided_filter(self):
        mask = axes_reversed(self.plane_labels > 0)
        return [torchops.permutohedral_filter(self.planes.mT, self.image.mT, mask=mask)]

    def window(self):
        return self._bilateral("direct")

    def smooth_lattice(self):
        return self._bilateral("lattice")

    def transform(self):
        def call(data, pos, query):
            return torchops.gauss_transform(data, pos, True, query=query)

        return self._with_gradients(call, self.planes, self.image * 60, self.image[..., :9] * 90)

    def upsample(self):
        coarse = self.planes[..., ::4, ::4]
        return [torchops.bilateral_upsample(coarse, self.image, sigma_spatial=2, sigma_color=0.5)]

    def fused_crf(self):
        return [self._crf(self.planes)]

    def trained_crf(self):
        return self._with_gradients(self._crf, self.planes)

    def crf_loss(self):
        def call(logits):
            return torchops.dense_crf_loss(logits, self.image, sigma_spatial=9, sigma_color=0.2)

        return self._with_gradients(call, self.planes)

    def softmax_rows(self):
        return self._with_gradients(lambda logits: torchops.softmax(logits, 1), self.rows)

    def softmax_planes(self):
        return self._with_gradients(lambda logits: torchops.log_softmax(logits, 1), self.planes)

    def loss_rows(self):
        return self._loss(self.rows, self.row_labels)

    def loss_planes(self):
        return self._loss(self.planes, self.plane_labels)

    def strided_loss(self):
        return self._loss(with_gaps(self.planes), self.planes.half().mT)

    def token_scores(self):
        # With one feature, torch's products have no sum whose order could depend on the threads.
        layer = (self.rows[:, :1], self.rows[:1].T)
        return list(torchops.linear_token_scores(*layer, self.row_labels))

    def divergence(self):
        layers = (self.rows[:, :1], self.rows[:1].T, self.rows[:, 1:2], self.rows[1:2].T)
        return [torchops.linear_kl_div(*layers, reduction="none")]

    def _bilateral(self, method):
        def call(data, guide, sigmas):
            options = {"sigma_spatial": sigmas[0], "sigma_color": sigmas[1], "method": method}
            return torchops.bilateral_filter(data, guide, **options)

        return self._with_gradients(
            call, self.planes, self.image, self.image.new_tensor([1.1, 0.3])
        )

    def _crf(self, logits):
        return torchops.dense_crf(logits, self.image, iterations=2, sigma_color=0.2)

    def _loss(self, logits, target):
        return self._with_gradients(lambda input: torchops.cross_entropy(input, target), logits)

    def _with_gradients(self, function, *inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*inputs)
        gradients = torch.autograd.grad(output, inputs, output.detach()) if self.backward else ()
        return [output.detach(), *gradients]


def assert_same(actual, expected):
    """Bit for bit, but for the CRF's training, whose sums in torch depend on the thread count."""
    assert actual.keys() == expected.keys()
    for name in expected:
        tolerance = {} if name in ("trained_crf", "crf_loss") else {"rtol": 0, "atol": 0}
        torch.testing.assert_close({name: actual[name]}, {name: expected[name]}, **tolerance)
