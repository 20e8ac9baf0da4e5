"""`CaffeLoss`: a loss layer with a gradient scale."""

from torch import Tensor, nn

from torchops._checks import check_number
from torchops.caffe import _registry
from torchops.caffe._op import CaffeOp
from torchops.caffe._spec import read_layer
from torchops.criterion import scale_grad


class CaffeLoss(nn.Module):
    """A Caffe loss layer as a criterion: ``criterion(data, label)`` is the layer's first top.

    The value is the layer's own. Its gradient is multiplied by ``grad_scale``, which may be
    assigned later, and by the text's ``loss_weight``. The layer itself is ``.op``. One with a third
    bottom, such as ContrastiveLoss, takes three tensors in Caffe's order.

    Args:
        prototxt: the layer's text, as for `CaffeOp`, whose shapes and errors apply.
        grad_scale: a number.

    Raises:
        CaffeError: also if the layer does not take a label or has no top.
        TypeError: ``grad_scale`` is not a number.

    Examples:
        >>> criterion = torchops.caffe.CaffeLoss('type: "EuclideanLoss"', grad_scale=0.1)
        >>> data = torch.tensor([[3.0]], requires_grad=True)
        >>> loss = criterion(data, torch.tensor([[1.0]]))
        >>> loss.backward()
        >>> loss.item(), data.grad
        (2.0, tensor([[0.2000]]))
    """

    def __init__(self, prototxt: str, grad_scale: float = 1.0) -> None:
        super().__init__()
        self.grad_scale = check_number("grad_scale", grad_scale)
        spec = read_layer(prototxt)
        kind = _registry.built_in_for(spec)
        num_data = len(spec.bottoms) or max(kind.bottom_counts[0] if kind else 0, 2)
        self.op = CaffeOp(prototxt, num_data)
        if num_data < 2 or self.op.num_out == 0:
            raise spec.error("a loss needs data and a label as bottoms, and a top")
        self.loss_weight: float = next(iter(spec.common.loss_weight), 1.0)

    def forward(self, data: Tensor, label: Tensor, *others: Tensor) -> Tensor:
        tops = self.op(data, label, *others)
        loss = tops if isinstance(tops, Tensor) else tops[0]
        scale = self.grad_scale * self.loss_weight
        return loss if scale == 1 else scale_grad(loss, scale)

    def extra_repr(self) -> str:
        return f"grad_scale={self.grad_scale}"
