#!/bin/sh
# host.sh NAME NUMBER: plugs new network, name and mount namespaces into the switch, and serves ssh.
set -eu
hostname "$1"
mount -t tmpfs tmpfs /dev/shm
mount --bind "$1.hosts" /etc/hosts
ip -batch - <<END
link set lo up
link add name eth0 type veth peer name to-$1 netns 1
address add 10.7.0.$2/24 dev eth0
address add fd07::$2/64 dev eth0 nodad
link set eth0 up
END
nsenter --target 1 --net ip link set "to-$1" master switch up
exec /usr/sbin/sshd -D -f sshd_config -E "$PWD/$1.sshd"
