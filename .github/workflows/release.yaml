# A tag such as v0.1.0 publishes the image and the chart to this repository's packages, and the
# plugin to its releases.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: The tag, the crates and the chart name one version
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -qxF "version = \"$version\"" Cargo.toml
          grep -qxF "version: $version" charts/understudy/Chart.yaml
          grep -qxF "appVersion: $version" charts/understudy/Chart.yaml
      - run: cargo install --locked cargo-deny
      - run: cargo deny --locked check
      - run: cargo clippy --locked --workspace --all-targets -- --deny warnings

  programs:
    needs: check
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: make programs
      # An artifact forgets which files are executable, and an archive does not.
      - run: tar -cf "programs-$RUNNER_ARCH.tar" target/programs
      - uses: actions/upload-artifact@v4
        with:
          name: programs-${{ matrix.runner }}
          path: programs-*.tar

  plugin:
    needs: check
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu, platform: linux-amd64, flags: -C target-feature=+crt-static}
          - {runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu, platform: linux-arm64, flags: -C target-feature=+crt-static}
          - {runner: macos-14, target: aarch64-apple-darwin, platform: darwin-arm64, flags: ""}
    runs-on: ${{ matrix.runner }}
    env:
      RUSTFLAGS: ${{ matrix.flags }}
      TARGET: ${{ matrix.target }}
      PLATFORM: ${{ matrix.platform }}
    steps:
      - uses: actions/checkout@v4
      - run: cargo build --release --locked --target "$TARGET" -p kubectl-understudy
      - run: tar -czf "kubectl-understudy-$PLATFORM.tar.gz" LICENSE -C "target/$TARGET/release" kubectl-understudy
      - uses: actions/upload-artifact@v4
        with:
          name: plugin-${{ matrix.platform }}
          path: kubectl-understudy-*.tar.gz

  publish:
    needs: [programs, plugin]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Image
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}
          for archive in programs-*.tar; do tar -xf "$archive"; done
          buildah build --platform linux/amd64,linux/arm64 --manifest "$image" .
          buildah login --username "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$GH_TOKEN"
          buildah manifest push --all "$image" "docker://$image"
      - name: Chart
        run: |
          sed -i "s|repository: local.test/understudy|repository: ghcr.io/${GITHUB_REPOSITORY,,}|" charts/understudy/values.yaml
          helm package charts/understudy
          helm registry login --username "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$GH_TOKEN"
          helm push understudy-*.tgz "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
      - name: Release
        run: |
          sha256sum kubectl-understudy-*.tar.gz understudy-*.tgz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --generate-notes --verify-tag kubectl-understudy-*.tar.gz understudy-*.tgz SHA256SUMS
