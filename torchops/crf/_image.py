"""The guide image of a CRF or of its loss."""

import torch
from torch import Tensor

from torchops._scales import Scales
from torchops.bilateral import check_guide, float_guide
from torchops.crf._logits import check_logits


def checked_image(logits: Tensor, image: Tensor, mask: Tensor | None) -> Tensor:
    """The image in float32 or float64."""
    check_logits(logits, mask)
    check_guide("logits", logits, "image", image, mask)
    return float_guide(image, logits)


def color_sigma(sigma_color: Scales | None, image: Tensor, default: float) -> Scales:
    """A default is in grey levels, so it is only safe where the dtype says what the units are."""
    if sigma_color is not None:
        return sigma_color
    if image.dtype != torch.uint8:
        raise ValueError(
            f"sigma_color must be given, in the image's own units, for an image of {image.dtype}. "
            f"The default, {default:g}, is for uint8; for a 0..1 image it would be "
            f"{default:g}/255 = {default / 255:.4f}, and for a normalised one that over each "
            "channel's std. tune_dense_crf finds it from a few labelled examples"
        )
    return default
