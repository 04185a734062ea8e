name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          # The last is the default. .ci/other-versions finds the first.
          python-version: |
            3.12
            3.11
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1" # the two builds of torch take most of a runner's disk
