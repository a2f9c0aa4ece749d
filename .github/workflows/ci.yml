name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # Mondays
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # A change gets the stages of .ci/run. The weekly run, or one started by hand, adds those of .ci/full.
  list:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      stages: ${{ steps.list.outputs.stages }}
    steps:
      - uses: actions/checkout@v7
      - id: list
        shell: bash
        run: |
          scripts=(run)
          case $GITHUB_EVENT_NAME in schedule | workflow_dispatch) scripts+=(full) ;; esac
          stages=$(for script in "${scripts[@]}"; do
            ".ci/$script" --list | jq --raw-input --arg script "$script" '{$script, stage: .}'
          done | jq --slurp --compact-output .)
          echo "stages=$stages" >> "$GITHUB_OUTPUT"

  stage:
    needs: list
    name: ${{ matrix.script }} ${{ matrix.stage }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.list.outputs.stages) }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # The install from a git URL clones this checkout.
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.11
            3.12
            3.13
      - name: Let the TPU compiler run in a namespace without a network
        if: matrix.stage == 'tpu'
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/${{ matrix.script }} ${{ matrix.stage }}
