"""Development scripts. docs/cuda-checks.md describes them."""
