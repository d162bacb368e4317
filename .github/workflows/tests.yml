name: tests

on:
  push:
    branches: [main]
  pull_request:

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
        python: ["3.12"]
        torch: ["2.13.0"]
        include:
          # These releases of torch come with the oldest Triton that we support. The other jobs get the newest.
          - { os: ubuntu-latest, python: "3.10", torch: "2.10.0", pins: triton==3.6.0 }
          - { os: ubuntu-latest, python: "3.11", torch: "2.11.0", pins: triton==3.6.0 }
          - { os: ubuntu-latest, python: "3.13", torch: "2.14.1" }
          - { os: ubuntu-latest, python: "3.14", torch: "2.16.0" }
          - { os: ubuntu-latest, python: "3.15", torch: "2.16.0" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # torch.compile needs the C++ compiler on the path.
      - uses: ilammy/msvc-dev-cmd@v1
        if: runner.os == 'Windows'
      - run: pip install torch==${{ matrix.torch }} --index-url https://download.pytorch.org/whl/cpu
      - run: pip install -e ".[test]" ${{ matrix.pins }}
      - run: pip install --no-deps timm
      - run: pytest -n 2

  checks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      - run: pip install -e ".[dev]"
      - run: ruff check . && ruff format --check . && mypy && mkdocs build --strict
