#!/bin/bash
# Runs as root in the virtual machine that boot.sh makes, and nowhere else.
set -euo pipefail
[[ -e /etc/bulkhead-test-guest ]] || { echo "guest.sh is only for boot.sh's guest" >&2 && exit 2; }
cd /test
trap 'journalctl --no-pager -o short-monotonic -u "bulkhead*" | tail -n 60; echo "guest: FAILED"' EXIT

step() { echo "guest: [$SECONDS s] $*"; }
fail() { echo "guest: $*" && exit 1; }
same() { [[ $1 == "$2" ]] || fail "line ${BASH_LINENO[0]}: got '$1', not '$2'"; }
has() { [[ $1 == *"$2"* ]] || fail "line ${BASH_LINENO[0]}: no '$2' in '$1'"; }
show() { systemctl show --value -p "$1" "${2:-bulkhead}"; }
eventually() {
    local deadline=$((SECONDS + 90))
    until "$@"; do
        ((SECONDS < deadline)) || fail "never true: $*"
        sleep 0.2
    done
}

reader=(setpriv --reuid 2001 --regid 2001 --groups bulkhead-readers)
writer=(setpriv --reuid 2002 --regid 2002 --groups bulkhead-writers)
stranger=(setpriv --reuid 2003 --regid 2003 --clear-groups)

step "installing"
dpkg -i --force-depends bulkhead_*.deb libbulkhead0_*.deb >/tmp/log 2>&1 || fail "$(</tmp/log)"
same "$(systemctl is-enabled bulkhead.socket) $(show ActiveState bulkhead.socket)" "enabled active"
same "$(show ActiveState)" inactive

step "activation by the first client, the C program of the README built against the package"
same "$(timeout 30 "${writer[@]}" ./first)" "4 0"
same "$(show ActiveState) $(stat -c %U "/proc/$(show MainPID)")" "active bulkhead"
bulkhead status --check --timeout 60 >/dev/null

step "roles"
bulkhead run 'table = arange(100000) * 3; left = zeros(50000, int64); right = zeros(50000, int64)'
same "$("${reader[@]}" bulkhead run 'table[7]')" 21
has "$("${reader[@]}" bulkhead run 'table[7] = 0' 2>&1)" PermissionError
has "$("${writer[@]}" bulkhead drill 2>&1)" PermissionError
has "$("${stranger[@]}" bulkhead list 2>&1)" PermissionError

step "a drill, as the journal, the status line and the metrics show it"
bulkhead drill
journalled() { [[ $(journalctl -o cat --output-fields=BULKHEAD_WORKER_PID BULKHEAD_EVENT=fault) ]]; }
eventually journalled
status_line() { [[ $(show StatusText) == "healthy; cpu, 4 arrays"*"1 faults" ]]; }
eventually status_line
grep -qx 'bulkhead_faults_total{device="cpu"} 1' /run/bulkhead/bulkhead.prom

step "reloading"
cp /etc/bulkhead/bulkhead.conf /tmp/good.conf
echo 'sparse = 2' >>/etc/bulkhead/bulkhead.conf
systemctl reload bulkhead 2>/dev/null && fail "a bad file was reloaded"
{ cat /tmp/good.conf && echo 'operators = 2003'; } >/etc/bulkhead/bulkhead.conf
systemctl reload bulkhead
eventually "${stranger[@]}" bulkhead list >/dev/null

epoch() { bulkhead status --json | grep -o '"epoch": [0-9]*'; }
intact() { same "$(bulkhead run '(table == arange(100000) * 3).all()')" True; }
replaced() { [[ $(show MainPID) != "$1" && $(show SubState) == running ]]; }
advanced() { (($(bulkhead run 'left[0]') > $1)); }

# Runs a command that must replace the daemon, under the two witnesses.
survives() {
    local before
    before=$(show MainPID)
    "$@"
    eventually replaced "$before"
    intact
    same "$(epoch)" "$first_epoch"
    kill -0 "$reading" "$writing" || fail "a witness has failed"
    eventually advanced "$(bulkhead run 'left[0]')"
}

first_epoch=$(epoch)
"${reader[@]}" ./witness read &
reading=$!
"${writer[@]}" ./witness write &
writing=$!
eventually advanced 0

for _ in 1 2 3; do
    step "kill -9"
    survives kill -KILL "$(show MainPID)"
done

step "systemctl restart"
survives systemctl restart bulkhead

step "a hung supervisor"
survives kill -STOP "$(show MainPID)"
has "$(journalctl -o cat -u bulkhead)" "Watchdog timeout"

step "a package upgrade"
survives dpkg -i --force-depends upgrade.deb 2>/tmp/log
has "$(dpkg-query -W bulkhead)" +upgrade

kill "$reading" "$writing"
wait "$reading"
wait "$writing"

step "stop and start, from the checkpoint"
count=$(bulkhead run 'left[0]')
systemctl stop bulkhead
same "$(show Result) $(show NFileDescriptorStore)" "success 0"
systemctl start bulkhead
intact
same "$(bulkhead run "(left == $count).all() & (right == $count).all()")" True

step "an instance of the template, with the CPU in place of its GPU"
mkdir /etc/systemd/system/bulkhead@1.service.d
{
    printf '[Service]\nExecStart=\n'
    sed -n '/^ExecStart=/,+1 { s/cuda:%i/cpu/; p }' /lib/systemd/system/bulkhead@.service
} >/etc/systemd/system/bulkhead@1.service.d/cpu.conf
systemctl daemon-reload
systemctl enable --quiet --now bulkhead@1.socket
bulkhead --socket /run/bulkhead-1.sock run 'table = arange(3)'
intact
before=$(show MainPID bulkhead@1)
dpkg -i --force-depends upgrade.deb >/tmp/log 2>&1
[[ $(show MainPID bulkhead@1) != "$before" ]] || fail "an upgrade did not restart the instance"
same "$(bulkhead --socket /run/bulkhead-1.sock run 'table.sum()')" 3

step "removing"
dpkg -r bulkhead >/tmp/log 2>&1
same "$(systemctl list-units --no-legend --state=active 'bulkhead*')" ""
[[ $(ls /var/lib/bulkhead) && $(ls /var/lib/bulkhead-1) ]] || fail "the checkpoints are gone"

trap - EXIT
step "PASSED"
