name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    # Its Open MPI 4.1 and MPICH 4.0 are the series that the tests are known to pass on.
    runs-on: ubuntu-22.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95.0 --profile default && rustup default 1.95.0
      # scripts/platforms installs the oldest supported Rust with it.
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run
