"""pydensecrf's interface on torchops' kernels. It needs NumPy, as pydensecrf does."""

from torchops.compat.pydensecrf import densecrf, utils

__all__ = ["densecrf", "utils"]
