#!/usr/bin/env bash
set -euo pipefail
umask 022

usage() {
  cat <<'END'
Installs or upgrades aenv as a systemd service. Sandboxes run on through an upgrade.

  install.sh              the programs in ../bin: an unpacked archive's, or those of `make build`
  install.sh ARCHIVE      a server archive, which must match the SHA256SUMS beside it
  install.sh --uninstall  pause the sandboxes, and remove the service and the programs but no data

Settings go in /var/lib/aenv/aenv.toml, and variables such as a store's key in /etc/default/aenv.
END
}

bin=/usr/local/bin
unit=/etc/systemd/system/aenv.service
dropin=$unit.d/10-scope.conf
rules=/etc/udev/rules.d/50-aenv.rules
variables=/etc/default/aenv
installed=("$bin/aenv-envd" "$bin/aenv" "$unit" "$dropin" "$rules")

say() { echo "==> $*" >&2; }
fail() {
  echo "install.sh: $*" >&2
  exit 1
}

# `aenv setup` checks the kernel and the distribution, and `aenv doctor` the rest.
check_host() {
  [[ $(uname -sm) == "Linux x86_64" ]] || fail "the server runs on x86-64 Linux, and this is $(uname -sm)"
  ((EUID == 0)) || fail "this needs root: run it with sudo"
  [[ -d /run/systemd/system ]] || fail "systemd is not running here; run \`aenv serve\` some other way, or use the image"
  exec 9>/run/aenv-install.lock
  flock --nonblock 9 || fail "another install.sh is running"
}

# The programs that this runs get the service's settings, and not the caller's.
load_variables() {
  local line
  unset "${!AENV_@}" "${!E2B_@}"
  if [[ -f $variables ]]; then
    # To systemd a value is not shell, so the file cannot be sourced.
    while read -r line || [[ $line ]]; do
      if [[ ${line%$'\r'} =~ ^([A-Za-z_][A-Za-z0-9_]*)\ *=\ *[\"\']?(.*[^\"\'])[\"\']?$ ]]; then export "${BASH_REMATCH[1]}=${BASH_REMATCH[2]}"; fi
    done <"$variables"
  fi
  home=${AENV_HOME:-/var/lib/aenv}
}

check_archive() {
  local sums sum
  sums=$(dirname "$1")/SHA256SUMS
  [[ -f $1 ]] || fail "there is no archive at $1"
  [[ -f $sums ]] || fail "there is no $sums to check the archive against"
  sum=$(sha256sum <"$1")
  grep -Fxq "${sum%% *}  $(basename "$1")" "$sums" || fail "$1 does not match $sums"
}

# stage [ARCHIVE] lays out in $new the files as they are to be installed.
stage() {
  local from file
  from=$(dirname "$(dirname "$(realpath "$0")")")
  if (($#)); then
    from=$work/archive
    mkdir "$from"
    tar -xzf "$1" -C "$from" --strip-components=1
  fi
  for file in bin/aenv bin/aenv-envd deploy/systemd/aenv.service; do
    [[ -f $from/$file ]] || fail "${1:-$from} has no $file: give a server archive, or run \`make build\` first"
  done
  install -D -m 755 -t "$new$bin" "$from/bin/aenv" "$from/bin/aenv-envd"
  install -D -m 644 "$from/deploy/systemd/aenv.service" "$new$unit"
  install -D -m 644 "$from/deploy/systemd/50-aenv.rules" "$new$rules"
  if (($(systemctl --version | awk 'NR == 1 { print int($2) }') < 254)); then
    sed -i /^DelegateSubgroup=/d "$new$unit"
    install -D -m 644 "$from/deploy/systemd/scope.conf" "$new$dropin"
  fi
}

# is_installed ROOT succeeds if the installed files are just those under ROOT.
is_installed() {
  local file
  for file in "${installed[@]}"; do
    if [[ -e $file || -e $1$file ]]; then cmp -s "$1$file" "$file" || return 1; fi
  done
}

# put ROOT makes them so. Each is renamed into place, since it may be running.
put() {
  local file
  for file in "${installed[@]}"; do
    if [[ -e $1$file ]]; then
      mkdir -p "$(dirname "$file")"
      cp -p "$1$file" "$file.new"
      sync "$file.new"
      mv "$file.new" "$file"
    else
      rm -f "$file"
    fi
  done
  systemctl daemon-reload
  if [[ -S /run/udev/control ]]; then udevadm control --reload; fi
}

# start goes back to the earlier release if this one fails, so that running guests are not left with no server.
start() {
  local since
  since=$(date +%s)
  say "starting the service"
  if systemctl restart aenv; then return; fi
  journalctl --identifier aenv --since "@$since" --lines 20 --output cat --no-pager >&2
  if [[ ! -e $old$unit ]] || is_installed "$old"; then
    fail "the service did not start, and systemd keeps trying; \`journalctl -t aenv\` says why"
  fi
  put "$old"
  # systemd is trying again by itself, with either release. A restart's signal could reach a server too early to be heard.
  systemctl start aenv || systemctl start aenv || fail "this release did not start, and nor does the earlier one, which is back in place"
  fail "this release did not start, so the earlier one is running again"
}

install_service() {
  local file
  mkdir -p "$bin"
  work=$(mktemp -d "$bin/.aenv-install.XXXXXX") # /tmp may not allow programs
  trap 'rm -rf "$work"' EXIT
  new=$work/new old=$work/old
  stage "$@"
  "$new$bin/aenv" version
  "$new$bin/aenv" setup
  systemd-run --quiet --scope --property Delegate=yes "$new$bin/aenv" doctor # with the cgroups that the service will have

  for file in "${installed[@]}"; do
    mkdir -p "$(dirname "$old$file")"
    if [[ -e $file ]]; then cp -p "$file" "$old$file"; fi
  done
  if is_installed "$new" && is_serving; then
    say "this release is installed and running already"
  else
    put "$new"
    start
  fi
  systemctl enable --quiet aenv
  say "aenv is serving. For the E2B SDKs: eval \"\$(sudo aenv env${AENV_HOME:+ --home $home})\""
}

# An install that was interrupted may have replaced the program and not the process.
is_serving() {
  systemctl is-active --quiet aenv && [[ /proc/$(systemctl show --value --property MainPID aenv)/exe -ef $bin/aenv ]]
}

uninstall_service() {
  if [[ -e $unit ]]; then
    say "pausing the sandboxes"
    systemctl stop aenv
    # Only a server can pause them, and it unmounts this once they are durable.
    if mountpoint -q "$home/run/staging"; then
      fail "some sandboxes are not paused and durable, so nothing was removed: get \`systemctl start aenv\` to work, and try again"
    fi
    systemctl disable --quiet aenv
  fi
  rm -f "${installed[@]}" /etc/modules-load.d/aenv.conf
  if [[ -d $unit.d ]]; then rmdir --ignore-fail-on-non-empty "$unit.d"; fi
  systemctl daemon-reload
  say "aenv is uninstalled. Its data is still in $home"
}

case $#:${1-} in
1:-h | 1:--help) usage ;;
1:--uninstall)
  check_host
  load_variables
  uninstall_service
  ;;
0: | 1:[!-]*)
  if (($#)); then check_archive "$1"; fi
  check_host
  load_variables
  install_service "$@"
  ;;
*)
  usage >&2
  exit 2
  ;;
esac
