#!/usr/bin/env bash
# Builds a Debian package for this machine's release and architecture, and prints its path. Needs dpkg-dev.
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022

case "$*" in
  "") profile=release folder=release ;;
  --debug) profile=dev folder=debug ;;
  *) echo "usage: packaging/build-deb.sh [--debug]" >&2 && exit 2 ;;
esac

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
cargo build --locked --profile "$profile" --bins
version=$("$target/$folder/leveret" --version | cut -d' ' -f2)
architecture=$(dpkg --print-architecture)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
root=$scratch/debian/leveret

install -D --strip -t "$root/usr/bin" "$target/$folder"/{leveret,leveret-bench}
install -D -m 644 -t "$root/etc/leveret" packaging/leveret.toml
install -D -m 644 -t "$root/lib/systemd/system" packaging/leveret.service
install -D -m 644 -t "$root/usr/share/leveret" packaging/monitoring/{alerts.yml,grafana-dashboard.json}
install -D -t "$root/DEBIAN" packaging/debian/{postinst,prerm,postrm}
install -m 644 -t "$root/DEBIAN" packaging/debian/conffiles
mkdir -p "$root/usr/share/doc/leveret"
cp -r --no-preserve=mode ./*.md docs "$root/usr/share/doc/leveret"
cat LICENSE-MIT LICENSE-APACHE >"$root/usr/share/doc/leveret/copyright"

# dpkg-shlibdeps runs only beside a debian/control, even an empty one.
touch "$scratch/debian/control"
libraries=$(cd "$scratch" && dpkg-shlibdeps -O "$root"/usr/bin/*)
cat >"$root/DEBIAN/control" <<CONTROL
Package: leveret
Version: $version
Architecture: $architecture
Maintainer: ${DEBFULLNAME:-The Leveret authors} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk "$root" | cut -f1)
Depends: ${libraries#shlibs:Depends=}, adduser, procps
Section: net
Priority: optional
Description: low-latency AMQP 0-9-1 message broker
 Leveret stands in for RabbitMQ, with its HTTP API, its metrics and a web
 console. The package also has leveret-bench, a load and latency client.
CONTROL
(cd "$root" && find lib usr -type f -exec md5sum {} + >DEBIAN/md5sums)

package=$target/debian/leveret_${version}_$architecture.deb
mkdir -p "$target/debian"
dpkg-deb --root-owner-group --build "$root" "$package" >&2
echo "$package"
