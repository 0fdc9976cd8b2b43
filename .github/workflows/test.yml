name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # The tests of several hosts make network namespaces.
    container:
      image: rust:1.95-bookworm
      options: --privileged
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup component add clippy rustfmt
      - run: scripts/test

  # The tests that need only Rust.
  portable:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends mesa-vulkan-drivers libvulkan1
      - run: cargo build --locked
      - run: target/debug/hetr devices --test
      # Those of jobs watch processes through /proc.
      - run: cargo test --locked --workspace --exclude hetr-python --no-fail-fast -- ${{ runner.os == 'macOS' && '--skip cluster::' || '' }}

  install:
    runs-on: ubuntu-latest
    container:
      # The minimum version.
      image: rust:1.89-bookworm
      options: --privileged
    timeout-minutes: 60
    steps:
      - run: >-
          apt-get update && apt-get install -y --no-install-recommends
          openmpi-bin libopenmpi-dev libclang-dev iproute2 dataset-fashion-mnist python3-venv
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - run: scripts/check-install
      - run: scripts/check-examples --release

  # The licences and advisories of the dependencies.
  audit:
    runs-on: ubuntu-latest
    container:
      image: rust:1.95-bookworm
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: scripts/audit
