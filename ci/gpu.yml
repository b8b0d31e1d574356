# Copy this file and multigpu-gate.yml to .github/workflows/, and set the branch, the labels and the installs.
name: GPU

on:
  pull_request:
  push:
    branches: [develop, "gpu/**"]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

jobs:
  multigpu:
    # A fork's code never reaches the runner this way. Review it, then push it to a branch named gpu/...
    if: github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository
    uses: ./.github/workflows/multigpu-gate.yml
    with:
      device: gpu
      runs-on: '["self-hosted", "linux", "gpu"]'
      install: |
        python -m venv .venv
        .venv/bin/pip install 'paddlepaddle-gpu==3.3.*' --extra-index-url https://www.paddlepaddle.org.cn/packages/stable/cu126/
        .venv/bin/pip install 'pytest-multigpu[paddlenlp] @ git+URL@COMMIT'
      install-judge: python -m venv .venv && .venv/bin/pip install 'pytest-multigpu[upload] @ git+URL@COMMIT'
      # The statuses are the CPU workflow's to judge: it has the unit tests' report, and runs every layout.
      options: --source paddlenlp --cases-only
