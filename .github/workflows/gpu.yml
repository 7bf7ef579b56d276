name: GPU

# Its settings are repository variables: see docs/results.md.
# There is no pull_request trigger, so code from a fork reaches these runners only when a
# maintainer pushes it to a branch and starts the workflow.
on:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      torch:
        description: The version of torch
      build:
        description: Its build, such as cu126
      packages:
        description: Other versions, such as torchao==0.11.0 transformers==4.53.2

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
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./.github/actions/gpu
        with:
          torch: ${{ inputs.torch || vars.MULTIRANK_TORCH }}
          build: ${{ inputs.build || vars.MULTIRANK_BUILD }}
          packages: ${{ inputs.packages || vars.MULTIRANK_PACKAGES }}
          index: ${{ !inputs.build && vars.MULTIRANK_INDEX_CUDA || '' }}
          gpus: ${{ vars.MULTIRANK_GPUS || 2 }}
          part: ${{ matrix.part }}/${{ strategy.job-total }}
