"""What the lattice and the direct sums share, as two ways to one Gaussian sum."""
