"""An exported program calls the bare operators, which have no forward mode."""

import pytest
import torch
from torch.autograd import forward_ad

import torchops

pytestmark = pytest.mark.compiles
LABELS = torch.tensor([0, 2])
FUNCTIONS = {
    "softmax": lambda x: torchops.softmax(x, 1),
    "cross_entropy": lambda x: torchops.cross_entropy(x, LABELS),
    "linear_cross_entropy": lambda x: torchops.linear_cross_entropy(x, torch.eye(3), LABELS),
    "scale_grad": lambda x: torchops.scale_grad(x, 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_tangent_is_refused_and_not_dropped(name):
    class Model(torch.nn.Module):
        def forward(self, x):
            return FUNCTIONS[name](x)

    x = torch.randn(2, 3)
    program = torch.export.export(Model(), (x,)).module()
    with pytest.raises(NotImplementedError, match="no forward mode"):
        torch.func.jvp(program, (x,), (x,))
    with forward_ad.dual_level():
        assert torch.equal(program(x), FUNCTIONS[name](x))
        with pytest.raises(NotImplementedError, match="no forward mode"):
            program(forward_ad.make_dual(x, x))
