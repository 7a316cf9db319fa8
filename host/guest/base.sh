# Turns a fresh bootstrap into the base template. It runs inside that tree, with
# SOURCES (the text of sources.list) and NAMESERVER in its environment.
set -eu
umask 022

# Nothing of the host stays: its names, mirrors, proxies and credentials.
rm -f /etc/hostname /etc/resolv.conf /etc/machine-id /var/lib/dbus/machine-id
rm -f /etc/apt/sources.list /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/99mmdebstrap
rm -f /var/cache/debconf/*-old /var/lib/dpkg/*-old /var/cache/apt/*.bin
find /var/lib/apt/lists /var/log -type f -delete
: >/etc/machine-id
printf '%s' "$SOURCES" >/etc/apt/sources.list
printf 'nameserver %s\n' "$NAMESERVER" >/etc/resolv.conf
printf '127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n' >/etc/hosts

echo 'Acquire::Languages "none";' >/etc/apt/apt.conf.d/50no-translations
sed -i /force-unsafe-io/d /etc/dpkg/dpkg.cfg.d/99mmdebstrap
mv /etc/dpkg/dpkg.cfg.d/99mmdebstrap /etc/dpkg/dpkg.cfg.d/no-docs
# Some packages fail to install if they cannot link a manual page.
for section in 1 2 3 4 5 6 7 8; do mkdir -p "/usr/share/man/man$section"; done

echo LANG=C.UTF-8 >/etc/default/locale

# Every command starts a login shell. The stock files would start several
# programs each time, and replace the PATH that the caller asked for.
cat >/etc/profile <<'END'
export PATH LANG="${LANG:-C.UTF-8}"

if [ -n "${PS1-}" ] && [ -n "${BASH-}" ] && [ "$BASH" != /bin/sh ]; then
  . /etc/bash.bashrc
fi

for script in /etc/profile.d/*.sh; do
  if [ -r "$script" ]; then . "$script"; fi
done
unset script
END
cat >/etc/skel/.profile <<'END'
if [ -n "${BASH-}" ] && [ -f ~/.bashrc ]; then . ~/.bashrc; fi
if [ -d ~/bin ]; then PATH=~/bin:$PATH; fi
if [ -d ~/.local/bin ]; then PATH=~/.local/bin:$PATH; fi
END
cp /etc/skel/.profile /root/.profile
rm -f /etc/skel/.bash_logout /etc/profile.d/01-locale-fix.sh

useradd --uid 1000 --user-group --create-home --shell /bin/bash user
# Without !fqdn, sudo would look up the sandbox's name on every call.
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
visudo --check --quiet

# A sandbox is its own virtual environment, so a bare `pip install` may work.
printf '[global]\nbreak-system-packages = true\n' >/etc/pip.conf
python3 -m compileall -q /usr/lib/python3*
