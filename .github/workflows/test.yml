name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        torch: ["2.13.0"]
        python: ["3.11"]
        include:
          - { os: ubuntu-latest, torch: "2.11.0", python: "3.11" }
          - { os: ubuntu-latest, torch: "2.16.0", python: "3.13" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      OMP_WAIT_POLICY: passive
      PYTHONUTF8: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      # These are the steps of `make test`, since Windows has no make.
      - run: pip install torch==${{ matrix.torch }} --editable ".[test]"
      - if: matrix.os == 'ubuntu-latest' && matrix.torch == '2.13.0'
        run: ruff check . && ruff format --check . && mypy
      - run: pytest --numprocesses auto --dist worksteal
