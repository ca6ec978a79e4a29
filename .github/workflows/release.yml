# Tests and builds gradmesh on each system. A tag such as v0.2.0 also drafts a release of the binaries.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  CARGO_INCREMENTAL: "0"
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  build:
    name: ${{ matrix.target }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          # A binary needs a glibc as new as that of the system that built it.
          - { target: x86_64-unknown-linux-gnu, runner: ubuntu-22.04 }
          - { target: aarch64-unknown-linux-gnu, runner: ubuntu-22.04-arm }
          - { target: aarch64-apple-darwin, runner: macos-15 }
          - { target: x86_64-pc-windows-msvc, runner: windows-2025 }
    env:
      PACKAGE: gradmesh-${{ matrix.target }}
    steps:
      - name: Keep the line ends of the tests' files
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update
      - name: Install a software Vulkan driver
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install --yes libvulkan1 mesa-vulkan-drivers
          echo GRADMESH_REQUIRE_WGPU=1 >> "$GITHUB_ENV"
      - name: Test
        run: cargo test --locked --workspace --no-fail-fast
      - name: Build
        run: cargo build --locked --release
      - name: Try the binary
        run: |
          target/release/gradmesh doctor
          target/release/gradmesh train --device cpu --steps 2
      - name: Pack
        run: |
          mkdir "$PACKAGE" dist
          cp -r README.md LICENSE-APACHE LICENSE-MIT docs "$PACKAGE"
          if [ "$RUNNER_OS" = Windows ]; then
            cp target/release/gradmesh.exe "$PACKAGE"
            7z a "dist/$PACKAGE.zip" "$PACKAGE"
          else
            cp target/release/gradmesh "$PACKAGE"
            tar -czf "dist/$PACKAGE.tar.gz" "$PACKAGE"
          fi
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ env.PACKAGE }}
          path: dist/*
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Draft the release
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum gradmesh-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes gradmesh-* SHA256SUMS
