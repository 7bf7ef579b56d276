name: multirank canary
description: Runs multirank's suite or your own tests on nightlies, and bisects what got worse.

inputs:
  index:
    description: The URL of PyTorch's nightly index for this runner, or of your mirror.
    required: true
  tests:
    description: Your own tests, as paths for pytest. Without this, the suite runs.
  pytest-args:
    description: More arguments for pytest.
  packages:
    description: What else to install, as arguments for `uv pip install`.
  nightlies:
    description: >
      Which of torch, torchao and transformers to take fresh. The default is all three for the
      suite, and torch for your own tests.
  device:
    description: cpu or cuda.
    default: cpu
  explore:
    description: How many more cells of the suite to draw, other ones each night. 0 draws none.
    default: "100"
  accept:
    description: If true, this run becomes the baseline though it is worse.
  name:
    description: Tells this canary's baseline from others in the repository. The default is the device.

# What PyTorch's cross-repository CI relay takes. A job that failed before it had results has none.
outputs:
  conclusion:
    description: success if nothing is worse than the baseline, else failure.
    value: ${{ steps.judge.outputs.conclusion }}
  torch-commit:
    description: The commit that tonight's torch was built from.
    value: ${{ steps.judge.outputs.torch-commit }}
  passed:
    description: How many tests passed.
    value: ${{ steps.judge.outputs.passed }}
  failed:
    description: How many tests failed, whether or not they failed in the baseline too.
    value: ${{ steps.judge.outputs.failed }}
  skipped:
    description: How many tests were skipped, or met a known bug.
    value: ${{ steps.judge.outputs.skipped }}
  test-results:
    description: Those three counts, as JSON.
    value: ${{ steps.judge.outputs.test-results }}

runs:
  using: composite
  steps:
    - name: Check the inputs, and make an environment
      id: start
      shell: bash
      env:
        INDEX: ${{ inputs.index }}
        TESTS: ${{ inputs.tests }}
        PYTEST_ARGS: ${{ inputs.pytest-args }}
        PACKAGES: ${{ inputs.packages }}
        NIGHTLIES: ${{ inputs.nightlies || (inputs.tests && 'torch' || 'torch torchao transformers') }}
        DEVICE: ${{ inputs.device }}
        EXPLORE: ${{ inputs.explore }}
        ACCEPT: ${{ inputs.accept }}
        NAME: ${{ inputs.name || inputs.device }}
      run: |
        source "$GITHUB_ACTION_PATH/../steps.sh"
        expect index "$INDEX" '[a-z]+://[^[:space:]]+' "the URL of PyTorch's nightly index"
        expect nightlies "$NIGHTLIES" 'torch( torchao)?( transformers)?' \
          "torch, and then torchao or transformers or both"
        expect device "$DEVICE" 'cpu|cuda' "cpu or cuda"
        expect explore "$EXPLORE" '0|[1-9][0-9]*' "a whole number"
        expect accept "$ACCEPT" '(true|false)?' "true or false"
        expect name "$NAME" '[A-Za-z0-9][A-Za-z0-9_.-]*' "letters, digits, dots and dashes"
        make_environment
        echo "name=$NAME" >> "$GITHUB_OUTPUT"
        echo "nightlies=$NIGHTLIES" >> "$GITHUB_OUTPUT"

    - name: Restore the baseline
      uses: actions/cache/restore@v6
      with:
        path: .multirank-ci/canary
        key: multirank-canary-${{ steps.start.outputs.name }}=${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: multirank-canary-${{ steps.start.outputs.name }}=

    - name: Install nightlies
      shell: bash
      env:
        INDEX: ${{ inputs.index }}
        TESTS: ${{ inputs.tests }}
        PACKAGES: ${{ inputs.packages }}
        NIGHTLIES: ${{ steps.start.outputs.nightlies }}
      run: |
        source "$GITHUB_ACTION_PATH/../steps.sh"
        rm -f "$KEPT"/canary/*/report.md
        split nightlies "$NIGHTLIES"
        split from_index "${NIGHTLIES% transformers}"
        from_git=()
        [[ $NIGHTLIES != *transformers ]] || from_git=(git+https://github.com/huggingface/transformers)
        uv pip install --prerelease=allow "--index=$INDEX" "${from_index[@]}"
        uv pip freeze > "$SCRATCH/nightlies.txt"
        install_the_rest "${from_git[@]}"
        multirank doctor --nightly "${nightlies[@]}"

    - name: Check that torch can use the GPUs
      if: inputs.device == 'cuda'
      shell: bash
      env:
        DEVICE: ${{ inputs.device }}
      run: |
        source "$GITHUB_ACTION_PATH/../steps.sh"
        check_gpus

    - name: Run the tests
      shell: bash
      env:
        TESTS: ${{ inputs.tests }}
        PYTEST_ARGS: ${{ inputs.pytest-args }}
        DEVICE: ${{ inputs.device }}
        EXPLORE: ${{ inputs.explore }}
      run: |
        source "$GITHUB_ACTION_PATH/../steps.sh"
        of_the_suite=(--multirank-architectures=all)
        [[ $EXPLORE == 0 ]] ||
          of_the_suite+=("--multirank-explore=$EXPLORE" "--multirank-explore-seed=$(date -u +%Y%m%d)")
        [[ -z $TESTS ]] || of_the_suite=()
        run_tests "$SCRATCH/tonight.jsonl" "${of_the_suite[@]}" ||
          echo "The next step judges these results."

    - name: Compare with the baseline, and bisect
      id: judge
      shell: bash
      env:
        INDEX: ${{ inputs.index }}
        TESTS: ${{ inputs.tests }}
        PYTEST_ARGS: ${{ inputs.pytest-args }}
        DEVICE: ${{ inputs.device }}
        ACCEPT: ${{ inputs.accept }}
        NAME: ${{ steps.start.outputs.name }}
      run: |
        source "$GITHUB_ACTION_PATH/../steps.sh"
        judge=("--outputs=$GITHUB_OUTPUT")
        [[ $ACCEPT != true ]] || judge+=(--accept)
        # After the first night, a folder without a baseline means that the cache lost it.
        [[ $GITHUB_RUN_NUMBER == 1 ]] || judge+=(--require-baseline)

        bisect=("--index=$INDEX" "--pytest-arg=--multirank-device=$DEVICE" ${TESTS:+--here})
        [[ -n $TESTS ]] || bisect+=(--pytest-arg=--multirank-architectures=all)
        split words "$PYTEST_ARGS"
        for word in "${words[@]}"; do
          [[ $word != --multirank-*=* ]] || bisect+=("--pytest-arg=$word")
        done
        # Each trial gets what was installed after the nightlies, as it is tonight.
        while read -r requirement; do
          bisect+=("--with=${requirement/ @ /@}")
        done < <(uv pip freeze --exclude-editable --exclude pytest-multirank |
          grep -v -x -F -f "$SCRATCH/nightlies.txt")

        multirank canary "$SCRATCH/tonight.jsonl" "$KEPT/canary/$NAME" "${judge[@]}" -- "${bisect[@]}"

    - name: Show the report
      id: report
      if: always() && steps.start.outcome == 'success'
      shell: bash
      env:
        NAME: ${{ steps.start.outputs.name }}
      run: |
        source "$GITHUB_ACTION_PATH/../steps.sh"
        mkdir -p "$KEPT/canary/$NAME"
        cd "$KEPT/canary/$NAME"
        [[ -f report.md ]] || echo "The job failed before it had results." > report.md
        cat report.md >> "$GITHUB_STEP_SUMMARY"
        [[ ! -f accepted.jsonl ]] || echo "has-baseline=true" >> "$GITHUB_OUTPUT"

    # The newest entry is the one restored, so one without a baseline would hide an older one.
    - name: Save the baseline
      if: always() && steps.report.outputs.has-baseline == 'true'
      uses: actions/cache/save@v6
      with:
        path: .multirank-ci/canary
        key: multirank-canary-${{ steps.start.outputs.name }}=${{ github.run_id }}-${{ github.run_attempt }}

    - name: Publish the report, the matrix and the results
      if: always() && steps.report.outcome == 'success'
      uses: actions/upload-artifact@v7
      with:
        name: multirank-canary-${{ steps.start.outputs.name }}
        path: .multirank-ci/canary
        include-hidden-files: true
        overwrite: true
