#!/bin/bash
# Runs a command as root in a virtual machine that has the Soft-RoCE device rxe0, and no network
# beyond itself. The guest sees this host's files read-only, and FOLDER, writable, at the same path.
#
#   tests/deploy/soft_roce.sh FOLDER COMMAND...
set -euo pipefail
folder=$(realpath "$1")
shift
cache=${XDG_CACHE_HOME:-$HOME/.cache}/deltad-tests/soft-roce
PATH=$PATH:/usr/sbin

# rdma_rxe loads crc32_generic by name, so modprobe does not know that it needs it.
modules=(virtio_pci 9pnet_virtio 9p crc32_generic rdma_rxe dummy)

# Keeps Debian's kernel, the modules above in the order that they load, and a static BusyBox, which
# could not be installed without removing the host's own.
fetch_guest() {
    local work package version archive
    mkdir -p "$(dirname "$cache")"
    work=$(mktemp -d "$cache.XXXXXX")
    package=$(apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" { print $2 }')
    version=${package#linux-image-}
    (cd "$work" && apt-get -qq -o APT::Sandbox::User=root download "$package" busybox-static)
    for archive in "$work"/*.deb; do
        dpkg-deb --extract "$archive" "$work/tree"
    done
    depmod --basedir "$work/tree" "$version"
    mkdir -p "$work/kept/modules"
    modprobe --dirname "$work/tree" --set-version "$version" --show-depends --all "${modules[@]}" |
        awk '$1 == "insmod" && !seen[$2]++ { printf "%02d %s\n", NR, $2 }' |
        while read -r order module; do
            cp "$module" "$work/kept/modules/$order.ko"
        done
    cp "$work/tree/boot/vmlinuz-$version" "$work/kept/kernel"
    cp "$work/tree/bin/busybox" "$work/kept"
    mv --no-target-directory "$work/kept" "$cache"
    rm -rf "$work"
}

[[ -d $cache ]] || fetch_guest

boot=$(mktemp -d)
trap 'rm -rf "$boot"' EXIT
mkdir -p "$boot"/root/{bin,host}
cp "$cache/busybox" "$boot/root/bin"
cp -r "$cache/modules" "$boot/root"

cat >"$boot/root/job" <<END
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run TMPDIR=/var/tmp
mount -t 9p -o trans=virtio,msize=512000 folder ${folder@Q}
ip link set lo up
ip link add wire0 mtu 9000 type dummy
ip address add 192.0.2.1/24 dev wire0
ip link set wire0 up
rdma link add rxe0 type rxe netdev wire0
ulimit -l unlimited
cd ${PWD@Q}
${*@Q}
echo \$? >${folder@Q}/status
END

cat >"$boot/root/init" <<'END'
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in /modules/*; do
    insmod "$module"
done
mount -t 9p -o trans=virtio,msize=512000,ro,cache=loose host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs dev /host/dev
ln -s /proc/self/fd /host/dev/fd
mkdir /host/dev/shm
for place in dev/shm run var/tmp; do
    mount -t tmpfs tmpfs "/host/$place"
done
cp /job /host/run/job
chroot /host /bin/bash /run/job
poweroff -f
END
chmod +x "$boot/root/init"
(cd "$boot/root" && find . | "$cache/busybox" cpio -o -H newc >../initrd 2>/dev/null)

rm -f "$folder/status"
qemu-system-x86_64 -accel tcg,thread=multi -cpu max -smp 2 -m 3072 \
    -nodefaults -nic none -display none -serial stdio -no-reboot \
    -kernel "$cache/kernel" -initrd "$boot/initrd" \
    -append 'console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off' \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -virtfs "local,path=$folder,mount_tag=folder,security_model=none" </dev/null
exit "$(cat "$folder/status")"
