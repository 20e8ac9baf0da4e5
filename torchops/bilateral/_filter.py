"""The bilateral filter as a function and a Module."""

from torch import Tensor

from torchops._channel_first import IMAGE_DTYPES, check_channel_first
from torchops._checks import check_flag
from torchops._harness.subclasses import call_on_subclasses, has_subclass
from torchops._scales import Scales
from torchops._sigmas import Sigma, describe, register_sigma
from torchops.bilateral._guide import WIDE_INTEGERS, Sigmas, check_guide, float_guide
from torchops.bilateral._kernels import filter_guided, guided_kernels
from torchops.bilateral._method import ModuleWithMethod, check_method


def bilateral_filter(
    input: Tensor,
    guide: Tensor | None = None,
    *,
    sigma_spatial: Scales,
    sigma_color: Scales,
    spacing: Scales | None = None,
    mask: Tensor | None = None,
    method: str = "auto",
    pos_grad: str = "smooth",
) -> Tensor:
    """Averages each point with those that are near it and alike in ``guide``.

    Each sigma is a number, one value per axis or channel, or a tensor, which receives gradients.
    Values per axis follow the tensor's axis order. A tensor of shape ``(B, 1)`` or ``(B, n)`` has a
    row for each batch item.

    Args:
        input: ``(B, C, *S)``, float or integer.
        guide: ``(B or 1, G, *S)``, float or integer; ``input`` itself by default.
        sigma_spatial: The Gaussian's width in pixels, or in the units of ``spacing``.
        sigma_color: Its width in the guide's own units.
        spacing: The voxel size per axis.
        mask: bool ``(B, *S)``. A False point is absent, and its output is 0.
        method: ``"direct"`` sums over a window, which is accurate, and takes time in proportion to
            its area. ``"lattice"`` approximates, in a time that does not grow with the sigmas.
            ``"auto"`` takes the window for small inputs and up to a sigma of about 5 pixels, or 3.5
            for a grey guide, and the lattice beyond.
        pos_grad: The kind of gradient that the guide and the sigmas get where the lattice runs, as
            in `permutohedral_filter`.

    Returns:
        ``(B, C, *S)`` in the dtype of ``input``; an integer one gives float32 in the same units.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices do not match, a sigma or a spacing is not positive, the guide
            is not finite, or ``G + len(S)`` exceeds 32.

    Examples:
        >>> edge = torch.tensor([[[9, 11, 10, 200, 200, 200]]], dtype=torch.uint8)
        >>> torchops.bilateral_filter(edge, sigma_spatial=8, sigma_color=20).round()
        tensor([[[ 10.,  10.,  10., 200., 200., 200.]]])
    """
    if has_subclass(input, guide, sigma_spatial, sigma_color, spacing, mask):
        return call_on_subclasses(bilateral_filter, locals())
    name = "input" if guide is None else "guide"
    check_channel_first("input", input, "C", IMAGE_DTYPES)
    check_guide("input", input, name, input if guide is None else guide, mask)
    check_method(method, pos_grad)
    data = input if input.is_floating_point() else input.float()
    if guide is None:  # The kernels copy the data only once if it is the guide too.
        guide = input if input.dtype in WIDE_INTEGERS else data
    guide, sigmas = float_guide(guide, data), Sigmas(sigma_spatial, sigma_color, spacing)
    kernels = guided_kernels(name, guide, sigmas, mask, data.shape[0], method, pos_grad)
    return filter_guided(kernels, data, normalize=True)


class BilateralFilter(ModuleWithMethod):
    """`bilateral_filter` as a Module.

    With ``learnable``, its parameters are ``log_sigma_spatial`` and ``log_sigma_color``, so the
    sigmas stay positive; one number learns one shared sigma, and a sequence one for each axis or
    channel. The attributes ``sigma_spatial`` and ``sigma_color`` read and set them.
    Without ``learnable``, an ``nn.Parameter`` that is given or assigned is kept as it is.

    A call takes ``input``, ``(B, C, *S)``. Its other arguments, its result and its errors are the
    function's.

    Raises:
        TypeError: A sigma has the wrong type, or a Parameter is given for a learned one.
        ValueError: A sigma is not positive, or a learned one is set to another number of values.

    Examples:
        >>> denoise = torchops.BilateralFilter(3.0, [0.1, 0.1, 0.1], learnable=True)
        >>> denoise(torch.rand(1, 3, 16, 16)).square().mean().backward()
        >>> denoise.log_sigma_color.grad.shape
        torch.Size([3])
    """

    sigma_spatial = Sigma()
    sigma_color = Sigma()

    def __init__(
        self,
        sigma_spatial: Scales,
        sigma_color: Scales,
        *,
        learnable: bool = False,
        method: str = "auto",
        pos_grad: str = "smooth",
    ) -> None:
        super().__init__(method, pos_grad)
        check_flag("learnable", learnable)
        self.learnable = bool(learnable)
        register_sigma(self, "sigma_spatial", sigma_spatial, learnable)
        register_sigma(self, "sigma_color", sigma_color, learnable)

    def forward(
        self,
        input: Tensor,
        guide: Tensor | None = None,
        *,
        spacing: Scales | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        return bilateral_filter(
            input,
            guide,
            sigma_spatial=self.sigma_spatial,
            sigma_color=self.sigma_color,
            spacing=spacing,
            mask=mask,
            method=self.method,
            pos_grad=self.pos_grad,
        )

    def extra_repr(self) -> str:
        return (
            f"sigma_spatial={describe(self.sigma_spatial)}, "
            f"sigma_color={describe(self.sigma_color)}, "
            f"learnable={self.learnable}, {self.method_repr()}"
        )
