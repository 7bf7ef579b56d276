name: GPU

# Settings, as repository variables (docs/ci.md): MULTIRANK_GPU_RUNNER, MULTIRANK_GPUS.
# There is no pull_request trigger, so code from a fork reaches these runners only when a
# maintainer pushes it to a branch and starts the workflow.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  suite:
    if: vars.MULTIRANK_GPU_RUNNER != ''
    runs-on: ${{ vars.MULTIRANK_GPU_RUNNER }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        part: [1, 2, 3, 4]
    env:
      GPUS: ${{ vars.MULTIRANK_GPUS || 2 }}
      PART: ${{ matrix.part }}
      PARTS: ${{ strategy.job-total }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install --quiet --editable ".[suite]" pytest-split
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - run: multirank doctor
      - name: Run this runner's part
        run: |
          multirank report releases/*.jsonl -o durations.json
          pytest -n auto --multirank-device=cuda --multirank-results=results.jsonl \
            --splits "$PARTS" --group "$PART" --durations-path durations.json \
            --splitting-algorithm least_duration
      - name: Check that the GPUs were used
        if: ${{ !cancelled() }}
        run: multirank audit results.jsonl --gpus "$GPUS" --sweep releases/*.jsonl
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: results-${{ matrix.part }}
          path: results.jsonl
