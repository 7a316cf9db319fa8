# shellcheck shell=bash
# Stands in for `ss -Htuln sport = :PORT`: it lists the sockets that listen.

refuse() {
  echo "ss: this stand-in cannot do '$1': install iproute2" >&2
  exit 2
}

flags='' filter=''
for arg; do
  case $arg in
  -*[!Htulnp]*) refuse "$arg" ;;
  -*) flags+=$arg ;;
  *) filter+=${arg// /} ;;
  esac
done
[[ $flags == *l* ]] || refuse "$*"
[[ $flags == *[tu]* ]] || flags+=tu
[[ $filter =~ ^(\(?sport==?:([0-9]+)\)?)?$ ]] || refuse "$*"
wanted=${BASH_REMATCH[2]}

# list prints the sockets of protocol $1 that are in the kernel's state $2, named $3.
list() {
  for table in "/proc/net/$1" "/proc/net/${1}6"; do
    [[ -r $table ]] || continue
    while read -r _ address _ state _; do
      [[ $state == "$2" ]] || continue
      port=$((16#${address#*:}))
      if [[ -z $wanted ]] || ((port == 10#$wanted)); then echo "$1 $3 0 0 *:$port *:*"; fi
    done <<<"$(<"$table")"
  done
}

[[ $flags == *H* ]] || echo 'Netid State Recv-Q Send-Q Local Address:Port Peer Address:Port'
[[ $flags != *t* ]] || list tcp 0A LISTEN
[[ $flags != *u* ]] || list udp 07 UNCONN
