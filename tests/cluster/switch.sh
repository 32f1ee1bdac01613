#!/bin/sh
# The first process of a test cluster, in new namespaces and in the cluster's directory.
# It ends when its input does, and the kernel then ends all the others.
set -eu
mount -t tmpfs tmpfs /run
mkdir /run/sshd
ip link set lo up
ip link add name switch type bridge mcast_snooping 0
ip link set switch up

ssh-keygen -q -t ed25519 -N '' -f key
cat >ssh_config <<END
IdentityFile "$PWD/key"
KexAlgorithms curve25519-sha256
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
LogLevel ERROR
END
cat >sshd_config <<END
HostKey "$PWD/key"
AuthorizedKeysFile "$PWD/key.pub"
StrictModes no
PidFile none
MaxStartups 100
END
# Logins get a plain shell and none of the machine's own settings or keys.
sed "s|^root:.*|root:*:0:0::$PWD:/bin/sh|" /etc/passwd >passwd
echo 'nameserver 127.0.0.1' >resolv.conf
mount --bind ssh_config /etc/ssh/ssh_config
mount --bind passwd /etc/passwd
mount --bind resolv.conf /etc/resolv.conf

: >switch.up
# While the shell waits, it reaps orphans.
cat >/dev/null
exit 0
