#!/bin/bash
# Writes FILE, a tar of Debian with about 2 GiB of packages, unless it is there.
# `aenv bench storage` starts from it, and has no uplink to make it itself.
set -euo pipefail

file=${1:?usage: packages-root.sh FILE}
[[ -f $file ]] && exit
mkdir -p "$(dirname "$file")"

packages=python3-numpy,python3-scipy,python3-pandas,python3-matplotlib,python3-sklearn,python3-pip
packages+=,build-essential,gfortran,cmake,git,golang-go,default-jdk-headless,nodejs

# In a mount namespace of its own, mmdebstrap cannot leave /proc mounted.
unshare --mount mmdebstrap --mode=root --variant=minbase --format=tar --include="$packages" \
  --dpkgopt=force-unsafe-io bookworm "$file.part"
mv "$file.part" "$file"
