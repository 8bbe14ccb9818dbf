name: matrix

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.session }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
        session: [lint, together, example, plugin, install, core-3.10, core-3.11, core-3.12, core-3.13]
        include:
          - { os: ubuntu-latest, session: sanitize }
          - { os: ubuntu-latest, session: wheel }
          - { os: ubuntu-24.04-arm, session: wheel }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip clones this checkout
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          # The last is the default. The Triton server needs one from 3.10 to 3.12.
          python-version: |
            3.10
            3.12
            3.13
            3.11
      - name: Allow network namespaces, and take torch without CUDA
        if: runner.os == 'Linux'
        run: |
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          echo "PIP_FIND_LINKS=https://download.pytorch.org/whl/cpu/torch/" >> "$GITHUB_ENV"
      - run: pip install nox
      - run: nox --session "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
