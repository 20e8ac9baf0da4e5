"""Gradient scaling, and the criterion wrapper. The public names are in `torchops`."""
