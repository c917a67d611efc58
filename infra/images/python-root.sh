#!/bin/sh
# python-root.sh ROOT REQUIREMENT COMMAND: installs Debian's Python, REQUIREMENT and its COMMAND, and nothing more.
set -eu
root=$1
standard=$root/usr/lib/python3.11
packages=$root/usr/local/lib/python3.11/dist-packages
mkdir -p "$root/usr/bin" "$root/usr/lib/ssl"
cp /usr/bin/python3.11 "$root/usr/bin/python3"
cp -RL /usr/lib/python3.11 "$standard"
cp /etc/ssl/certs/ca-certificates.crt "$root/usr/lib/ssl/cert.pem"
python3 "$(echo /build/wheels/pip-*.whl)/pip" install --quiet --root-user-action=ignore \
    --no-index --find-links /build/wheels --no-compile --target "$packages" "$2"
mv "$packages/bin/$3" "$root/usr/bin"

cd "$standard"
rm -rf config-3.11-* curses dbm distutils lib2to3 pydoc_data test turtle.py unittest venv sitecustomize.py \
    lib-dynload/_curses* lib-dynload/_dbm* lib-dynload/_*test* lib-dynload/nis* lib-dynload/readline*
cd "$packages"
rm -rf bin zstandard/_cffi*
find . -type f \( -name '*.c' -o -name '*.h' -o -name '*.pyi' -o -name '*.pyx' -o -name '*.pxd' \) -delete
find . -name '*.so' -exec strip --strip-unneeded {} +

# Keep only bytecode, compiled now: the root is read-only, so Python could not cache any later.
find "$root" -name __pycache__ -prune -exec rm -r {} +
python3 -m compileall -q -b -j 0 -s "$root" -p / "$root/usr"
find "$root" -name '*.py' -delete
sh /build/finish-root.sh "$root"
