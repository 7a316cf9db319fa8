# shellcheck shell=bash
# Stands in for `curl -s -o /dev/null -w "%{http_code}" URL` and `curl -f URL`.
# It learns the status of a GET, and never gives the body. It has no HTTPS, as
# busybox's TLS fails the handshake with today's servers.

refuse() {
  echo "curl: this stand-in cannot do '$1': install curl" >&2
  exit 2
}

url='' format='' fail=''
while (($#)); do
  case $1 in
  -o | --output) [[ $2 == /dev/null ]] || refuse "$1 $2"; shift ;;
  -w | --write-out) format=$2; shift ;;
  --fail) fail=1 ;;
  --silent | --show-error) ;;
  -*[!fsS]*) refuse "$1" ;;
  -*f*) fail=1 ;;
  -*) ;;
  *) url=${1%%#*} ;;
  esac
  shift
done
[[ $url == *://* ]] || url=http://$url
[[ $url =~ ^http://(([^/?@]*)@)?(\[[^]]+\]|[^/?:]+)(:([0-9]+))?([/?].*)?$ ]] || refuse "$url"
login=${BASH_REMATCH[2]} host=${BASH_REMATCH[3]} port=${BASH_REMATCH[5]} path=${BASH_REMATCH[6]}

# Unlike wget, bash tries each address of a name, and a server on localhost may have either.
ask() {
  exec 3<>"/dev/tcp/${host//[][]/}/${port:-80}" || return
  request="GET /${path#/} HTTP/1.1"$'\r\n'"Host: $host${port:+:$port}"$'\r\nAccept: */*\r\nConnection: close\r\n'
  [[ -z $login ]] || request+="Authorization: Basic $(printf %s "$login" | "${BASH%/*}/busybox" base64 -w 0)"$'\r\n'
  printf '%s\r\n' "$request" >&3
  read -r -t 60 line <&3 && echo "$line"
}

code=000
[[ $(ask 2>/dev/null) =~ HTTP/[0-9.]+\ ([0-9]{3}) ]] && code=${BASH_REMATCH[1]}
printf %b "${format//'%{http_code}'/$code}"
[[ $code != 000 ]] || exit 7
[[ -z $fail ]] || ((code < 400)) || exit 22
