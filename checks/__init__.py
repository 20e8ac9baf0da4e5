"""Other compilers, and every way to install: `make check-installs`. For Linux.

These lie outside tests/ because they take long, and because test_installs.py needs only pytest,
where tests/conftest.py needs a torchops that is already built.
"""
