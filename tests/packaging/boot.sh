#!/usr/bin/env bash
# Tests the packages under a real systemd, in a virtual machine with no network and no disk.
# Nothing is installed on this machine. usage: boot.sh PACKAGE_DIRECTORY WORK_DIRECTORY
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
packages=$(realpath "$1")
mkdir -p "$2"
cd "$2"
ours=("$packages"/{bulkhead,libbulkhead0,libbulkhead-dev}_*.deb)

# The guest's system is this machine's release, and is kept until the dependencies change.
needs=$(dpkg-deb -f "${ours[0]}" Depends | sed 's/ *[(|][^,]*//g; s/ //g')
needs+=,systemd,systemd-sysv,dbus,dpkg,base-files,base-passwd,bash,dash,coreutils,diffutils
needs+=,findutils,grep,sed,tar,util-linux,mount,libc-bin,init-system-helpers,perl-base
if [[ ! -e needs || $(<needs) != "$needs" ]]; then
    rm -rf base kernel linux-image-*.deb
    # shellcheck disable=SC1091
    mmdebstrap --quiet --variant=extract --include="$needs" \
        "$(. /etc/os-release && echo "$VERSION_CODENAME")" base
    apt-get download -qq "$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/ *Depends: //p')"
    dpkg-deb --fsys-tarfile linux-image-*.deb | tar -xO --wildcards './boot/vmlinuz-*' >kernel
    rm -rf base/usr/share/{doc,locale,man} base/var/{cache,lib}/apt linux-image-*.deb
    cp base/usr/share/base-passwd/passwd.master base/etc/passwd
    cp base/usr/share/base-passwd/group.master base/etc/group
    systemd-sysusers --root="$PWD/base" 2>/dev/null
    systemd-id128 new >base/etc/machine-id
    : >base/var/lib/dpkg/status
    ln -s lib/systemd/systemd base/init
    (cd base && find . | cpio --quiet -o -H newc -R 0:0) >base.cpio
    echo "$needs" >needs
fi

rm -rf extra unpacked upgrade
mkdir -p extra/test extra/etc/systemd/system
cp "${ours[@]}" "$here/guest.sh" extra/test
touch extra/etc/bulkhead-test-guest
cat >extra/etc/systemd/system/test.service <<'END'
[Unit]
Wants=dbus.service
After=dbus.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate
[Service]
Type=oneshot
TimeoutStartSec=800
ExecStart=/test/guest.sh
StandardOutput=tty
TTYPath=/dev/ttyS0
END

# The upgrade is the same package under a later version.
dpkg-deb -R "${ours[0]}" upgrade
sed -i '/^Version:/s/$/+upgrade/' upgrade/DEBIAN/control
dpkg-deb --root-owner-group -Znone -b upgrade extra/test/upgrade.deb >/dev/null

# The clients see only what the packages hold.
for package in "${ours[@]:1}"; do dpkg-deb -x "$package" unpacked; done
cp "$here/witness.c" .
awk '/^```/ { inside = $0 == "```c"; next } inside' "$here/../../README.md" >first.c
read -ra flags < <(PKG_CONFIG_LIBDIR=$(echo "$PWD"/unpacked/usr/lib/*/pkgconfig) \
    pkg-config --cflags --libs bulkhead)
for program in first witness; do cc $program.c "${flags[@]}" -o extra/test/$program; done

(cat base.cpio && cd extra && find . | cpio --quiet -o -H newc -R 0:0) >initrd
timeout 900 qemu-system-x86_64 -accel tcg -cpu max -m 1536 -nic none -display none -no-reboot \
    -serial stdio -kernel kernel -initrd initrd \
    -append 'console=ttyS0 no_timer_check quiet panic=-1 systemd.show_status=no systemd.unit=test.service' \
    </dev/null | tee console.log
grep -q '^guest: .* PASSED' console.log
