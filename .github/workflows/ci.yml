name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  # The runners have no GPU, and this index has the CPU builds of torch.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.10" }
          - { os: ubuntu-24.04, python: "3.13" }
          - { os: ubuntu-24.04-arm, python: "3.12" }
          - { os: macos-15, python: "3.12" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make test

  lint-and-compilers:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint
      - run: sudo apt-get update && sudo apt-get install -y clang g++-aarch64-linux-gnu qemu-user
      - run: .venv/bin/pip install --group cross
      - run: PATH="$PWD/.venv/bin:$PATH" python -m pytest checks/test_compilers.py -v -ra --no-skips

  cuda:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: cuda
          create-args: cuda-version=13.0 cuda-nvcc-impl cuda-cudart-dev cuda-cccl
      # Without nvcc, the compile check would skip itself.
      - run: nvcc --version && make check-cuda
        shell: bash -el {0}

  sanitize:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: sudo sysctl vm.mmap_rnd_bits=28 # ThreadSanitizer cannot map its memory with more.
      - run: make sanitize

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install cibuildwheel==4.4.0 pytest
      - run: cibuildwheel --output-dir wheelhouse # pyproject.toml has its settings.
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.os }}
          path: wheelhouse/*.whl
          if-no-files-found: error
      - name: Try that wheel under each torch, and the other ways to install
        if: matrix.os == 'ubuntu-24.04'
        run: >-
          python -m pytest checks/test_installs.py -v -ra --no-skips --wheel="$(ls wheelhouse/*.whl)"
          -k "not cuda and not second_python and not test_the_workflow"

  cuda-wheels:
    strategy:
      fail-fast: false
      matrix:
        cuda: [12, 13]
    runs-on: ubuntu-24.04
    container: quay.io/pypa/manylinux_2_28_x86_64 # as old a glibc as torch's own wheels need
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make cuda-wheels CUDA=${{ matrix.cuda }} PYTHON=/opt/python/cp312-cp312/bin/python
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-cu${{ matrix.cuda }}
          path: dist/*.whl
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: [tests, lint-and-compilers, cuda, sanitize, sdist, wheels, cuda-wheels]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
