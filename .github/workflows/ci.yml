name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run
  macos:
    runs-on: macos-15
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The other tests need Linux's tools, loopback device or signals.
      - run: >-
          scripts/test tests/test_accuracy.py tests/test_autograd.py tests/test_hard_cases.py
          tests/test_interface.py tests/test_layouts.py tests/test_loading.py tests/test_reductions.py
