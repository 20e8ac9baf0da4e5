"""Dense CRFs. Their public names are exported by `torchops` itself."""
