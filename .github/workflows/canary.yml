name: Canary

# Settings, as repository variables (docs/ci.md): MULTIRANK_NIGHTLY_INDEX_CPU, and for the GPU job
# MULTIRANK_NIGHTLY_INDEX_CUDA and MULTIRANK_GPU_RUNNER.
on:
  schedule:
    - cron: "17 15 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Accept this run, though it is worse
        type: boolean
        default: false

permissions:
  contents: read

concurrency: canary

jobs:
  nightly:
    strategy:
      fail-fast: false
      matrix:
        device: ${{ fromJSON(vars.MULTIRANK_GPU_RUNNER && '["cpu", "cuda"]' || '["cpu"]') }}
    runs-on: ${{ matrix.device == 'cuda' && vars.MULTIRANK_GPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 240
    env:
      DEVICE: ${{ matrix.device }}
      INDEX: ${{ matrix.device == 'cuda' && vars.MULTIRANK_NIGHTLY_INDEX_CUDA || vars.MULTIRANK_NIGHTLY_INDEX_CPU }}
      ACCEPT: ${{ inputs.accept && '--accept' || '' }}
      # After the first night, a folder without a baseline means that the cache lost it.
      BASELINE: ${{ github.run_number != 1 && '--require-baseline' || '' }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/cache/restore@v4
        with:
          path: canary
          key: canary-${{ matrix.device }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: canary-${{ matrix.device }}-
      - name: Install nightlies
        run: |
          rm -f canary/report.md
          python3 -m venv "$RUNNER_TEMP/venv"
          pip="$RUNNER_TEMP/venv/bin/pip"
          "$pip" install --quiet --pre torch torchao --index-url "${INDEX:?set the nightly index: see docs/ci.md}"
          "$pip" install --quiet --editable ".[suite]" uv git+https://github.com/huggingface/transformers
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - run: multirank doctor --nightly
      - name: Run the suite
        continue-on-error: true  # the next step judges it
        run: pytest -n auto --multirank-device="$DEVICE" --multirank-results=tonight.jsonl
      - name: Compare with the last accepted run, and bisect
        # No index has transformers' main, so bisection holds it at the newest release.
        run: multirank canary tonight.jsonl canary ${ACCEPT:+"$ACCEPT"} ${BASELINE:+"$BASELINE"} -- --index "$INDEX" --with transformers --disk 12
      - name: Show the report
        if: always()
        run: |
          mkdir -p canary
          [ -f canary/report.md ] || echo "The job failed before it had results." > canary/report.md
          cat canary/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/cache/save@v4
        if: always()
        with:
          path: canary
          key: canary-${{ matrix.device }}-${{ github.run_id }}-${{ github.run_attempt }}
      - name: Publish the matrix and the results
        uses: actions/upload-artifact@v4
        if: always()
        with:
          name: canary-${{ matrix.device }}
          path: canary

  # A job of its own, so that no nightly code runs where the token can write.
  track:
    needs: nightly
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    permissions:
      contents: read
      issues: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: reports
      - run: .github/track-issue "$RESULT" reports/*/report.md
        env:
          GH_TOKEN: ${{ github.token }}
          RESULT: ${{ needs.nightly.result }}
