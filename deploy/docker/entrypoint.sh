#!/bin/bash
# Runs `aenv ARGS`. For `serve` it first readies the home, which is a volume.
set -euo pipefail

[[ ${1-} == serve ]] || exec aenv "$@"

settings=()
for arg in "${@:2}"; do
  case $arg in
  -h | --help) exec aenv "$@" ;;
  --prove) ;;
  --home | --home=* | --guest-dir | --guest-dir=*)
    echo "aenv: in this image, give ${arg%%=*} as a variable: AENV_HOME or AENV_GUEST_DIR" >&2
    exit 2
    ;;
  *) settings+=("$arg") ;;
  esac
done

if ! unshare --mount true 2>/dev/null; then
  echo "aenv: the server needs a privileged container: run it with --privileged" >&2
  exit 1
fi

image=/usr/local/share/aenv
home=${AENV_HOME:-/var/lib/aenv}
guest=${AENV_GUEST_DIR:-$home/guest}
mkdir -p "$home" "$guest"
if [[ $(stat --file-system --format %T "$home") == overlayfs ]]; then
  echo "aenv: $home is not a volume, so every sandbox and snapshot would go with this container: add -v aenv:$home" >&2
  exit 1
fi

# Setup removes an earlier image's files.
if ! cmp -s $image/manifest.json "$guest/unpacked"; then
  echo "Unpacking the guest's files" >&2
  tar -xf $image/guest.tar -C "$guest"
  sync --file-system "$guest"
  cp $image/manifest.json "$guest/unpacked"
fi

# A container's own /dev is a copy, in which the devices that ublk makes never appear.
if [[ -e /dev/ublk-control && -z ${AENV_DISK-} ]] && ! findmnt --types devtmpfs /dev >/dev/null; then
  echo "Note: disks are served by FUSE; for ublk, add -v /dev:/dev" >&2
  export AENV_DISK=fuse
fi

export AENV_LISTEN=${AENV_LISTEN:-0.0.0.0:8000}
aenv setup "${settings[@]}" # which fetches Firecracker, once, if KVM works
exec aenv "$@"
