#!/bin/sh
# finish-root.sh ROOT: adds the shared libraries that its programs need, their licences, and an account.
set -eu
root=$1
find "$root" -type f \( -name '*.so*' -o -perm -u+x \) -exec ldd {} + 2>/dev/null |
    grep -oE '\s/(usr/)?lib(64)?/\S+' | sort -u | xargs cp --parents --dereference -t "$root"
cp --parents --dereference /usr/share/doc/*/copyright /usr/lib/os-release "$root"
mkdir -p "$root/etc" "$root/var/lib/hawser"
mkdir -m 1777 "$root/tmp"
echo 'hawser:x:65532:65532::/var/lib/hawser:/nonexistent' >"$root/etc/passwd"
echo 'hawser:x:65532:' >"$root/etc/group"
chown 65532:65532 "$root/var/lib/hawser"
chmod -R a+rX "$root"
