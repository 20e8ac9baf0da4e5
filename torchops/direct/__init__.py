"""Gaussian sums taken pair by pair. Other features import only these names."""

from torchops.direct._cloud import check_point_count, cloud_points, weighted_mean
from torchops.direct._reach import window_radius
from torchops.direct._window import Window, checked_window, filter_in

__all__ = [
    "Window",
    "check_point_count",
    "checked_window",
    "cloud_points",
    "filter_in",
    "weighted_mean",
    "window_radius",
]
