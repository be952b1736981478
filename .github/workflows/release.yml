# Builds and checks a wheel for each supported torch and Python, and attaches them to the tag's release.
# THIS WORKFLOW HAS NOT BEEN RUN. `make wheel`, which it calls, has.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

jobs:
  wheel:
    runs-on: ubuntu-latest
    container: pytorch/manylinux2_28-builder:cuda13.0
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
        python: [cp311, cp312, cp313, cp314]
    env:
      PYTHON: /opt/python/${{ matrix.python }}-${{ matrix.python }}/bin/python
      TORCH: ${{ matrix.torch }}
      SINGA_BUILD_CUDA: "1"
    steps:
      - uses: actions/checkout@v4
      - run: make wheel
      - name: Install the wheel outside the checkout, and check it
        run: |
          rm -rf .venv-*
          "$PYTHON" -m venv /tmp/check
          /tmp/check/bin/pip install dist/*.whl
          cd /tmp && check/bin/python -m torch_singa check
      - uses: actions/upload-artifact@v4
        with:
          name: torch-${{ matrix.torch }}-${{ matrix.python }}
          path: dist/*.whl

  publish:
    if: startsWith(github.ref, 'refs/tags/')
    needs: wheel
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --repo "$GITHUB_REPOSITORY" --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
