#!/bin/bash
# Writes in DIR what the slow tests of deploy/ start from, unless it is there. They
# have no uplink, so they cannot make it themselves.
#
#   base.tar          a minimal Debian 13, in place of the image debian:13-slim
#   mirror/           as much of Debian's archive as the image's build asks for
#   trixie, bookworm  trees of Debian 13 and 12 that boot into systemd
set -euo pipefail

mkdir -p "${1:?usage: deploy-roots.sh DIR}"
cd "$1"
archive=http://deb.debian.org/debian

# bootstrap SUITE TARGET OPTION... cannot leave /proc mounted, since it has a mount namespace of its own.
bootstrap() {
  local suite=$1 target=$2
  shift 2
  [[ -e $target ]] && return
  rm -rf "part-$target"
  unshare --mount mmdebstrap --quiet --mode=root --variant=minbase --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' "$@" "$suite" "part-$target" "$archive"
  mv "part-$target" "$target"
}

# mirror PACKAGE... copies those and all that they depend on. The indexes are Debian's own, so their signatures hold.
mirror() {
  [[ -e mirror ]] && return
  local apt=$PWD/part-apt
  rm -rf "$apt"
  mkdir -p "$apt"
  tar -xf base.tar -C "$apt" ./etc/apt ./usr/share/keyrings ./var/lib/apt ./var/cache/apt
  local options=(-qq -o "Dir=$apt" -o Dir::State::status=/dev/null -o APT::Sandbox::User=root)
  apt-get "${options[@]}" update
  {
    printf '%s\n' "$archive"/dists/trixie/{InRelease,main/binary-amd64/Packages.xz,main/i18n/Translation-en.xz}
    apt-get "${options[@]}" install --print-uris --no-install-recommends "$@" | cut -d"'" -f2
  } | while read -r url; do
    path=${url#"$archive"}
    printf 'url = "%s"\noutput = "part-mirror/debian%b"\n' "$url" "${path//%/\\x}"
  done | curl --fail --fail-early --no-progress-meter --location --parallel --parallel-max 4 --create-dirs --config -
  rm -rf "$apt"
  mv part-mirror mirror
}

bootstrap trixie base.tar
# The Dockerfile's packages, those that `aenv setup` installs, and those of the guest.
mirror '?essential' '?priority(required)' apt ca-certificates curl e2fsprogs kmod qemu-system-x86 tini \
  mmdebstrap mount xz-utils linux-image-cloud-amd64 bash-static busybox-static \
  git iproute2 netbase procps sudo python3 python-is-python3 python3-pip python3-venv
for suite in trixie bookworm; do
  bootstrap $suite $suite --include=systemd-sysv,udev,dbus,procps,ca-certificates,e2fsprogs,kmod,qemu-system-x86
done
