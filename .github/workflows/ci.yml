name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      # torch's CUDA dependencies take about 7 GB, and a standard runner guarantees 14 GB of disk.
      - name: Remove unused SDKs
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1" # Otherwise every wheel stays on disk next to its installed files.
