# The harness patches the insides of Paddle, PaddleNLP and coverage.py. This finds a release that moves them.
name: Newest dependencies

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make venv
      # Without the constraints file, and past the upper bounds on the packages that are patched.
      - run: .venv/bin/uv pip install --python .venv --upgrade --compile-bytecode --editable '.[cpu,dev]'
      - run: .venv/bin/uv pip install --python .venv --compile-bytecode -P paddlepaddle -P coverage paddlepaddle coverage
      - run: .venv/bin/uv pip install --python .venv --compile-bytecode --no-deps --prerelease allow -P paddlenlp paddlenlp
      - run: make --keep-going test multigpu
