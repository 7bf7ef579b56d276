name: multirank on GPUs
description: Installs a torch that suits the runner, and runs multirank's suite or your own tests.

inputs:
  tests:
    description: Your own tests, as paths for pytest. Without this, the suite runs.
  pytest-args:
    description: More arguments for pytest.
  packages:
    description: What else to install, as arguments for `uv pip install`.
  torch:
    description: The version of torch. The default is the newest in multirank's release sets.
  build:
    description: The build of torch, such as cu126. The default is one that suits the driver.
  index:
    description: The URL of an index to take torch from, in place of `build`.
  device:
    description: cuda or cpu.
    default: cuda
  gpus:
    description: How many GPUs the runner must have.
    default: "1"
  part:
    description: Which share of the tests to run, such as 2/4.
    default: 1/1
  cache:
    description: Whether downloads and kernels go to the Actions cache, or stay on the runner.
    default: "true"
  name:
    description: Tells this job's artifact from those of other jobs in the run.
    default: gpu

runs:
  using: composite
  steps:
    - name: Check the inputs, and make an environment
      id: start
      shell: bash
      env:
        TESTS: ${{ inputs.tests }}
        PYTEST_ARGS: ${{ inputs.pytest-args }}
        PACKAGES: ${{ inputs.packages }}
        TORCH: ${{ inputs.torch }}
        BUILD: ${{ inputs.build }}
        INDEX: ${{ inputs.index }}
        DEVICE: ${{ inputs.device }}
        GPUS: ${{ inputs.gpus }}
        PART: ${{ inputs.part }}
        CACHE: ${{ inputs.cache }}
        NAME: ${{ inputs.name }}
      run: |
        source "$GITHUB_ACTION_PATH/../steps.sh"
        expect torch "$TORCH" '([0-9][0-9A-Za-z.+*]*)?' "a version, such as 2.7.1"
        expect device "$DEVICE" 'cuda|cpu' "cuda or cpu"
        expect gpus "$GPUS" '[1-9][0-9]*' "a positive whole number"
        expect part "$PART" '[1-9][0-9]*/[1-9][0-9]*' "a share, such as 2/4"
        ((${PART%/*} <= ${PART#*/})) || fail "There is no part $PART."
        expect cache "$CACHE" 'true|false' "true or false"
        expect name "$NAME" '[A-Za-z0-9][A-Za-z0-9_.-]*' "letters, digits, dots and dashes"
        make_environment
        # An entry is never rewritten, so the month lets packages that are not pinned move on.
        wanted=$({
          echo "$(torch_version) $BUILD $INDEX $DEVICE $PACKAGES ${TESTS:+own} $(date +%Y-%m)"
          uname -m
          python -V
          nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null || true
        } | sha256sum | cut -c -16)
        echo "downloads=multirank-downloads-$wanted" >> "$GITHUB_OUTPUT"
        echo "kernels=multirank-kernels-$wanted-$NAME-${PART/\//-of-}" >> "$GITHUB_OUTPUT"
        echo "artifact=multirank-results-$NAME-${PART%/*}" >> "$GITHUB_OUTPUT"

    - name: Restore the downloads
      id: downloads
      if: inputs.cache == 'true'
      uses: actions/cache/restore@v6
      with:
        path: .multirank-ci/downloads
        key: ${{ steps.start.outputs.downloads }}

    - name: Install torch
      shell: bash
      env:
        TORCH: ${{ inputs.torch }}
        BUILD: ${{ inputs.build || (inputs.device == 'cpu' && 'cpu' || 'auto') }}
        INDEX: ${{ inputs.index }}
        CACHE: ${{ inputs.cache }}
      run: |
        source "$GITHUB_ACTION_PATH/../steps.sh"
        install_torch

    - name: Check that torch can use the GPUs
      if: inputs.device == 'cuda'
      shell: bash
      env:
        DEVICE: ${{ inputs.device }}
        GPUS: ${{ inputs.gpus }}
      run: |
        source "$GITHUB_ACTION_PATH/../steps.sh"
        check_gpus

    - name: Install the rest
      shell: bash
      env:
        TESTS: ${{ inputs.tests }}
        PACKAGES: ${{ inputs.packages }}
        CACHE: ${{ inputs.cache }}
      run: |
        source "$GITHUB_ACTION_PATH/../steps.sh"
        install_the_rest pytest-split

    - name: Save the downloads
      if: inputs.cache == 'true' && steps.downloads.outputs.cache-hit != 'true'
      uses: actions/cache/save@v6
      with:
        path: .multirank-ci/downloads
        key: ${{ steps.start.outputs.downloads }}

    - name: Restore the kernels
      id: kernels
      if: inputs.cache == 'true'
      uses: actions/cache/restore@v6
      with:
        path: .multirank-ci/kernels
        key: ${{ steps.start.outputs.kernels }}

    - name: Check that ranks work here
      id: acceptance
      shell: bash
      env:
        TESTS: ${{ inputs.tests }}
        DEVICE: ${{ inputs.device }}
        CACHE: ${{ inputs.cache }}
      run: |
        source "$GITHUB_ACTION_PATH/../steps.sh"
        multirank doctor
        [[ -n $TESTS ]] || multirank run -m acceptance "--multirank-device=$DEVICE" \
          "--multirank-results=$SCRATCH/results/acceptance.jsonl"

    - name: Run the tests
      id: tests
      shell: bash
      env:
        TESTS: ${{ inputs.tests }}
        PYTEST_ARGS: ${{ inputs.pytest-args }}
        DEVICE: ${{ inputs.device }}
        PART: ${{ inputs.part }}
        CACHE: ${{ inputs.cache }}
      run: |
        source "$GITHUB_ACTION_PATH/../steps.sh"
        share=(--group "${PART%/*}" --splits "${PART#*/}" --splitting-algorithm least_duration)
        if [[ $PART == 1/1 ]]; then
          share=()
        elif [[ -z $TESTS ]]; then
          multirank report "$ROOT"/releases/*.jsonl -o "$SCRATCH/durations.json"
          share+=("--durations-path=$SCRATCH/durations.json")
        fi
        run_tests "$SCRATCH/results/results.jsonl" "${share[@]}"

    - name: Check that the suite used the GPUs
      if: ${{ !cancelled() && steps.tests.outcome != 'skipped' && inputs.device == 'cuda' && !inputs.tests }}
      shell: bash
      env:
        GPUS: ${{ inputs.gpus }}
      run: |
        source "$GITHUB_ACTION_PATH/../steps.sh"
        multirank audit "$SCRATCH/results/results.jsonl" --gpus "$GPUS" --sweep "$ROOT"/releases/*.jsonl

    - name: Save the kernels
      if: ${{ !cancelled() && steps.tests.outcome != 'skipped' && inputs.cache == 'true' && steps.kernels.outputs.cache-hit != 'true' }}
      uses: actions/cache/save@v6
      with:
        path: .multirank-ci/kernels
        key: ${{ steps.start.outputs.kernels }}

    - name: Publish the results
      if: always() && steps.acceptance.outcome != 'skipped'
      uses: actions/upload-artifact@v7
      with:
        name: ${{ steps.start.outputs.artifact }}
        path: ${{ runner.temp }}/multirank/results
        overwrite: true
