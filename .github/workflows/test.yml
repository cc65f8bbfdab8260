name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.command }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    # The tests install Redis, ZooKeeper and Curator from Debian, and kill processes that something has to reap.
    container:
      image: node:20-bookworm
      options: --init
    strategy:
      fail-fast: false
      matrix:
        command: [npm test, npm run test:package]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install micromamba, through which the package tests get Node 24
        if: matrix.command == 'npm run test:package'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: ${{ matrix.command }}
