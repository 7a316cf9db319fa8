#!/bin/bash
# Writes FILE, a tar of Debian with docker.io, unless it is there. The tests that
# use it have no uplink, so they cannot make it themselves.
set -euo pipefail

file=${1:?usage: docker-root.sh FILE}
[[ -f $file ]] && exit
mkdir -p "$(dirname "$file")"

# In a mount namespace of its own, mmdebstrap cannot leave /proc mounted.
unshare --mount mmdebstrap --mode=root --variant=minbase --format=tar --include=docker.io,busybox-static \
  --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
  bookworm "$file.part"
mv "$file.part" "$file"
