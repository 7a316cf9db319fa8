# shellcheck shell=bash
# Runs in a guest as root, with the arguments BUSYBOX STAGED TARGET MODE. It moves
# STAGED to TARGET, merging directories. With no MODE, a tar of STAGED is its input.
set -eu
shopt -s dotglob nullglob
busybox=$1 staged=$2 target=$3 mode=$4

if [ -n "$mode" ]; then
  "$busybox" chmod "$mode" "$staged"
else
  staging=${staged%/*}
  "$busybox" tar -x -o -f - -C "$staging"
  "$busybox" chown -hR "$("$busybox" stat -c %u:%g "$staging")" "$staged"
fi

is_dir() { [ -d "$1" ] && [ ! -L "$1" ]; }
refuse() { echo "$1" >&2 && exit 1; }

# check finds every clash before anything has moved.
check() {
  local entry
  if ! is_dir "$1"; then
    if is_dir "$2"; then refuse "$2 is a directory"; fi
  elif [ -d "$2" ]; then
    for entry in "$1"/*; do check "$entry" "$2/${entry##*/}"; done
  elif [ -e "$2" ] || [ -L "$2" ]; then
    refuse "$2 is not a directory"
  fi
}

place() {
  local entry batch=()
  if ! is_dir "$1" || [ ! -d "$2" ]; then
    # mv would follow a link to a directory.
    if [ -d "$2" ]; then "$busybox" rm "$2"; fi
    "$busybox" mv -f "$1" "$2"
    return
  fi
  for entry in "$1"/*; do
    if [ -d "$2/${entry##*/}" ]; then place "$entry" "$2/${entry##*/}"; else batch+=("$entry"); fi
    # One mv for many files, but not so many that their names are too long for it.
    if [ ${#batch[@]} = 200 ]; then
      "$busybox" mv -f "${batch[@]}" "$2/"
      batch=()
    fi
  done
  if [ ${#batch[@]} != 0 ]; then "$busybox" mv -f "${batch[@]}" "$2/"; fi
}

check "$staged" "$target"
place "$staged" "$target"
