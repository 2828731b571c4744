name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  HF_HUB_DISABLE_TELEMETRY: "1"
  ORT_DISABLE_TELEMETRY: "1"

jobs:
  # Everything, with a software GPU driver and a browser from Debian.
  debian:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: .ci/run

  others:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: pyproject.toml
      - name: Install OpenMP, which LightGBM needs
        if: runner.os == 'macOS'
        run: brew install libomp
      - run: python dev demo
      - run: python dev test
        env:
          TALLOW_REQUIRE_HUB: "1"
