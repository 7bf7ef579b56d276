name: multirank canary's issue
description: >
  Keeps one issue open while the canary is red. Give it a job of its own with `issues: write`, so
  that no nightly code runs where the token can write.

inputs:
  result:
    description: The result of the canary's job.
    required: true

runs:
  using: composite
  steps:
    # Unmerged, several artifacts get a folder each and a lone one gets none. So each holds a folder
    # named for its canary, and they are merged.
    - name: Fetch the reports
      uses: actions/download-artifact@v8
      with:
        pattern: multirank-canary-*
        merge-multiple: true
        path: ${{ runner.temp }}/multirank-reports

    - name: Update the issue
      shell: bash
      env:
        GH_TOKEN: ${{ github.token }}
        GH_REPO: ${{ github.repository }}
        RESULT: ${{ inputs.result }}
      run: |
        source "$GITHUB_ACTION_PATH/../steps.sh"
        expect result "$RESULT" 'success|failure|cancelled|skipped' "the result of the canary's job"
        shopt -s nullglob
        if [[ $RESULT != skipped ]]; then
          "$GITHUB_ACTION_PATH/track-issue" "$RESULT" "$RUNNER_TEMP"/multirank-reports/*/report.md
        fi
