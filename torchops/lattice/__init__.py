"""The permutohedral filter. Its public names are exported by `torchops` itself."""
