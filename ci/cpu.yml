# Copy this file and multigpu-gate.yml to .github/workflows/, and set the branch, the package and the installs.
name: CPU

on:
  pull_request:
  push:
    branches: [develop]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

jobs:
  unit-tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.head.sha || github.sha }}
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --editable . pytest-cov 'pytest-multigpu[cpu] @ git+URL@COMMIT'
      - run: pytest -m 'not multigpu' --cov=paddlenlp --cov-report=xml
      # The gate adds the XML in every artifact whose name starts with coverage-.
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: coverage-unit-tests
          path: coverage.xml
          overwrite: true

  multigpu:
    needs: unit-tests
    if: ${{ !cancelled() }}
    uses: ./.github/workflows/multigpu-gate.yml
    with:
      install: python -m venv .venv && .venv/bin/pip install 'pytest-multigpu[cpu] @ git+URL@COMMIT'
      install-judge: python -m venv .venv && .venv/bin/pip install 'pytest-multigpu[upload] @ git+URL@COMMIT'
      # Changed parallel code in this package must be run by a passing comparison, or waived.
      options: --source paddlenlp
      shards: "[1, 2]"
    secrets:
      CODECOV_TOKEN: ${{ secrets.CODECOV_TOKEN }}
