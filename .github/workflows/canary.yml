name: Canary

# Its settings are repository variables: see docs/results.md. Without them it stays off, and says so.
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
  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      devices: ${{ steps.plan.outputs.devices }}
    steps:
      - name: See which canaries are set up
        id: plan
        env:
          CPU: ${{ vars.MULTIRANK_NIGHTLY_INDEX_CPU }}
          CUDA: ${{ vars.MULTIRANK_NIGHTLY_INDEX_CUDA }}
          RUNNER: ${{ vars.MULTIRANK_GPU_RUNNER }}
        run: |
          off() {
            why="The $1 canary is off. To turn it on, set $2 (see docs/results.md), then start this workflow once with 'accept'."
            echo "::notice::$why"
            printf '%s\n\n' "$why" >> "$GITHUB_STEP_SUMMARY"
          }
          devices=
          if [[ -n $CPU ]]; then
            devices+=',"cpu"'
          else
            off CPU "the repository variable MULTIRANK_NIGHTLY_INDEX_CPU"
          fi
          if [[ -n $CUDA && -n $RUNNER ]]; then
            devices+=',"cuda"'
          else
            off GPU "the repository variables MULTIRANK_NIGHTLY_INDEX_CUDA and MULTIRANK_GPU_RUNNER"
          fi
          echo "devices=[${devices#,}]" >> "$GITHUB_OUTPUT"

  nightly:
    needs: plan
    if: needs.plan.outputs.devices != '[]'
    strategy:
      fail-fast: false
      matrix:
        device: ${{ fromJSON(needs.plan.outputs.devices) }}
    runs-on: ${{ matrix.device == 'cuda' && vars.MULTIRANK_GPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/canary
        with:
          device: ${{ matrix.device }}
          index: ${{ matrix.device == 'cuda' && vars.MULTIRANK_NIGHTLY_INDEX_CUDA || vars.MULTIRANK_NIGHTLY_INDEX_CPU }}
          accept: ${{ inputs.accept }}

  # A job of its own, so that no nightly code runs where the token can write.
  track:
    needs: nightly
    if: ${{ !cancelled() && needs.nightly.result != 'skipped' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
      issues: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/track
        with:
          result: ${{ needs.nightly.result }}
