"""What `python -m tools.check_installs` is made of."""
