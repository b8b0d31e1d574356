# Runs the cases on one or more runners, then judges them and the patch's coverage once.
# It needs no write permission, and no step that runs a test sees a secret.
name: multigpu gate

on:
  workflow_call:
    inputs:
      install:
        description: Commands that build `venv` with Paddle and pytest-multigpu in it
        type: string
        required: true
      venv:
        description: The folder that `install` builds
        type: string
        default: .venv
      install-judge:
        description: Commands that build .venv/ with pytest-multigpu[upload] in it; Paddle is not needed
        type: string
        required: true
      device:
        description: cpu or gpu
        type: string
        default: cpu
      runs-on:
        description: The labels of the runners for the cases, as JSON
        type: string
        default: '["ubuntu-latest"]'
      shards:
        description: One entry for each runner, as JSON, such as [1, 2, 3]
        type: string
        default: "[1]"
      options:
        description: For `multigpu gate`, such as --source paddlenlp
        type: string
        default: ""
      pytest-arguments:
        description: For pytest, split at spaces
        type: string
        default: ""
    secrets:
      CODECOV_TOKEN:
        description: Without it nothing is uploaded
        required: false

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  # The head, not GitHub's merge commit: annotations and Codecov both number the head's lines.
  COMMIT: ${{ github.event.pull_request.head.sha || github.sha }}
  BASE: origin/${{ github.base_ref || github.event.repository.default_branch }}
  OPTIONS: ${{ inputs.options }}

jobs:
  cases:
    runs-on: ${{ fromJSON(inputs.runs-on) }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        shard: ${{ fromJSON(inputs.shards) }}
    env:
      VENV: ${{ inputs.venv }}
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ env.COMMIT }}
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        id: install
        env:
          INSTALL: ${{ inputs.install }}
        run: |
          echo "/$VENV/" >> .git/info/exclude
          eval "$INSTALL"
          echo "fork=$(git merge-base "$BASE" HEAD)" >> "$GITHUB_OUTPUT"
      - name: Fetch the base branch's results, so that only the cases that the patch can affect run
        if: github.event_name == 'pull_request'
        uses: actions/cache/restore@v4
        with:
          key: multigpu-results-${{ inputs.device }}-${{ matrix.shard }}-${{ steps.install.outputs.fork }}
          restore-keys: multigpu-results-${{ inputs.device }}-${{ matrix.shard }}-
          path: ${{ runner.temp }}/cache/pytest-multigpu/results
      - name: Fetch the last attempt, so that only its failed cases run again
        if: github.run_attempt != '1'
        continue-on-error: true
        uses: actions/download-artifact@v4
        with:
          name: multigpu-${{ inputs.device }}-shard-${{ matrix.shard }}
          path: ${{ runner.temp }}/multigpu
      - name: Run the cases
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
          PYTEST_ARGUMENTS: --multigpu-device=${{ inputs.device }} ${{ inputs.pytest-arguments }}
        run: |
          # The runner empties this folder for each job, so no pull request leaves results for another.
          export XDG_CACHE_HOME="$RUNNER_TEMP/cache"
          read -ra options <<< "$OPTIONS"
          read -ra arguments <<< "$PYTEST_ARGUMENTS"
          if [ "$GITHUB_RUN_ATTEMPT" != 1 ]; then options+=(--failed); fi
          "$VENV/bin/multigpu" gate --base "$BASE" --shard "$SHARD" --output "$RUNNER_TEMP/multigpu" \
            "${options[@]}" -- "${arguments[@]}"
      - name: Keep the results, for the pull requests to this branch
        if: ${{ !cancelled() && github.event_name == 'push' }}
        uses: actions/cache/save@v4
        with:
          key: multigpu-results-${{ inputs.device }}-${{ matrix.shard }}-${{ env.COMMIT }}
          path: ${{ runner.temp }}/cache/pytest-multigpu/results
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: multigpu-${{ inputs.device }}-shard-${{ matrix.shard }}
          path: |
            ${{ runner.temp }}/multigpu
            !${{ runner.temp }}/multigpu/**/*.safetensors
          overwrite: true
          retention-days: 7

  verdict:
    needs: cases
    # GitHub counts a skipped job as passed, so this one runs even after a failed or cancelled shard.
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ env.COMMIT }}
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        id: install
        env:
          INSTALL: ${{ inputs.install-judge }}
        run: |
          echo /.venv/ >> .git/info/exclude
          eval "$INSTALL"
          echo "fork=$(git merge-base "$BASE" HEAD)" >> "$GITHUB_OUTPUT"
      - uses: actions/download-artifact@v4
        with:
          pattern: multigpu-${{ inputs.device }}-shard-*
          path: ${{ runner.temp }}/shards
      - name: Fetch the coverage of the other test jobs
        uses: actions/download-artifact@v4
        with:
          pattern: coverage-*
          path: ${{ runner.temp }}/reports
      - name: Fetch the base's coverage
        if: github.event_name == 'pull_request'
        uses: actions/cache/restore@v4
        with:
          key: multigpu-${{ inputs.device }}-${{ steps.install.outputs.fork }}
          path: ${{ runner.temp }}/multigpu/coverage.xml
      - name: Judge
        run: |
          shopt -s globstar nullglob
          read -ra options <<< "$OPTIONS"
          for file in "$RUNNER_TEMP"/reports/**/*.xml; do options+=(--with-report "$file"); done
          base="$RUNNER_TEMP/multigpu/coverage.xml"
          if [ -f "$base" ]; then options+=(--base-report "$base"); fi
          .venv/bin/multigpu gate --base "$BASE" --merge "$RUNNER_TEMP/shards" \
            --output "$RUNNER_TEMP/multigpu" "${options[@]}"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: multigpu-${{ inputs.device }}-verdict
          path: ${{ runner.temp }}/multigpu
          overwrite: true
      - name: Keep the coverage, as the base of later pull requests
        if: github.event_name == 'push'
        uses: actions/cache/save@v4
        with:
          key: multigpu-${{ inputs.device }}-${{ env.COMMIT }}
          path: ${{ runner.temp }}/multigpu/coverage.xml
      - name: Upload to Codecov
        if: ${{ !cancelled() }}
        env:
          CODECOV_TOKEN: ${{ secrets.CODECOV_TOKEN }}
        run: |
          report="$RUNNER_TEMP/multigpu/coverage.xml"
          if [ -n "$CODECOV_TOKEN" ] && [ -f "$report" ]; then .venv/bin/multigpu upload --report "$report"; fi
