# shellcheck shell=bash
# Stands in for `pgrep [-f] [-x] PATTERN`.

source=comm exact=''
while getopts fx flag; do
  case $flag in
  f) source=cmdline ;;
  x) exact=1 ;;
  *) set -- ;;
  esac
done
if (($# != OPTIND)); then
  echo 'pgrep: this stand-in takes only -f, -x and one pattern: install procps' >&2
  exit 2
fi
pattern=${!OPTIND}
[[ -z $exact ]] || pattern="^($pattern)\$"

status=1
for process in /proc/[0-9]*; do
  [[ $process != "/proc/$$" ]] || continue
  { mapfile -d '' words <"$process/$source"; } 2>/dev/null || continue
  name=${words[*]}
  if [[ ${name%$'\n'} =~ $pattern ]]; then
    echo "${process#/proc/}"
    status=0
  fi
done
exit $status
