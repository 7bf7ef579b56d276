name: Check

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: check-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Install a CPU build of torch
        env:
          BUILD: cpu
          INDEX: ${{ vars.MULTIRANK_INDEX_CPU }}
        run: |
          source .github/actions/steps.sh
          make_environment
          install_torch
      - name: Check
        run: |
          source .github/actions/steps.sh
          scripts/check
