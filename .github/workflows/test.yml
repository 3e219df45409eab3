name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    # This runner has g++ but no GPU and no nvcc. The Triton kernels run in Triton's interpreter,
    # the CUDA kernels are emulated, and the tests that need a GPU or nvcc are skipped.
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # PyPI's torch brings several GB of CUDA libraries. `make test` keeps the one it finds.
      - name: Install PyTorch for the CPU
        run: |
          python3 -m venv .venv
          .venv/bin/pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      - run: make test
