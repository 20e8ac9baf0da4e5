"""Drop-ins for other libraries. Import each by name, as in `torchops.compat.mxnet`."""
