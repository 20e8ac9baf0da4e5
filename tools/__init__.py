"""Development scripts. docs/code.md lists them."""
