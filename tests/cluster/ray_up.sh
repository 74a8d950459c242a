# ray_up.sh CONFIG [SWEEP OPTION ...]: runs in private namespaces, so all that it starts ends with it.
set -euo pipefail
python -c 'import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x49))'
mount -t tmpfs tmpfs /run
mkdir /run/sshd
ssh-keygen -q -t ed25519 -N '' -f ~/key
ssh-keygen -q -t ed25519 -N '' -f ~/host_key
cat > ~/sshd_config <<CONFIG
ListenAddress 127.0.0.1
HostKey $HOME/host_key
AuthorizedKeysFile $HOME/key.pub
PermitRootLogin prohibit-password
PasswordAuthentication no
StrictModes no
PidFile none
SetEnv HOME=$HOME RAY_TMPDIR=$HOME RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://
CONFIG
/usr/sbin/sshd -f ~/sshd_config
ray up -y --no-config-cache --disable-usage-stats "$1"
ray submit "$1" cluster/submit_sweep.py -- "${@:2}"
