#!/bin/sh
# Runs Hawser on a ship. It needs no network. As root:
#
#   hawser-ship.sh verify                     check this bundle
#   hawser-ship.sh grants [--database NAME]   print the SQL for MySQL's accounts
#   hawser-ship.sh install SETTINGS [CA]      start Kafka and the capture; CA is the shore's authority, if private
#   hawser-ship.sh enroll CODE                join the fleet, and start the client
#   hawser-ship.sh status | doctor | logs
#   hawser-ship.sh restart                    after a change of settings.env
#   hawser-ship.sh recover CODE               start over with an empty state
#   hawser-ship.sh upgrade                    to this bundle; it goes back by itself if that is not healthy
#   hawser-ship.sh rollback                   to the release before the last upgrade
#   hawser-ship.sh uninstall [--purge]        keeps the data and the settings, unless told to purge
#
# HAWSER_HOME (/opt/hawser), HAWSER_ENGINE (docker), HAWSER_COMPOSE (docker compose), HAWSER_PATIENCE (300 seconds)
set -eu
umask 077

home=${HAWSER_HOME:-/opt/hawser}
engine=${HAWSER_ENGINE:-docker}
composer=${HAWSER_COMPOSE:-$engine compose}
patience=${HAWSER_PATIENCE:-300}
bundle=$(cd "$(dirname "$0")" && pwd -P)
parts='hawser-ship.oci.tar hawser-cdc.oci.tar compose.yaml images.env settings.env hawser-ship.sh SIZES'

fail() {
    echo "$*" >&2
    exit 1
}

verify() {
    for part in $parts; do
        (cd "$1" && grep "  $part\$" SHA256SUMS | sha256sum --check --status) 2>/dev/null ||
            fail "The bundle is damaged: $part does not match its checksum. Nothing has changed. Copy it again."
    done
}

# image RELEASE SHIP|CDC: prints the image's name by digest, in whichever form this engine knows.
image() {
    for name in $(sed -n "s/^HAWSER_$2_[A-Z]*=//p" "$1/images.env"); do
        "$engine" image inspect "$name" >/dev/null 2>&1 && echo "$name" && return
    done
    return 1
}

load() {
    image "$1" SHIP >/dev/null || "$engine" load --quiet --input "$1/hawser-ship.oci.tar" >&2
    image "$1" CDC >/dev/null || "$engine" load --quiet --input "$1/hawser-cdc.oci.tar" >&2
}

# choose RELEASE: loads a release's images, and makes it the release that `compose` acts on.
choose() {
    release=$1
    load "$release" && HAWSER_SHIP_IMAGE=$(image "$release" SHIP) && HAWSER_CDC_IMAGE=$(image "$release" CDC) || return
    [ ! -f "$home/tls/ca.pem" ] || export HAWSER_CA_FILE=/etc/hawser/ca.pem
    export HAWSER_SHIP_IMAGE HAWSER_CDC_IMAGE
}

choose_current() {
    [ -e "$home/current" ] || fail "Hawser is not installed in $home. Run: hawser-ship.sh install SETTINGS"
    choose "$home/$(readlink "$home/current")"
}

compose() {
    $composer --progress quiet --project-name hawser-ship --project-directory "$home" \
        --env-file "$home/settings.env" --file "$release/compose.yaml" "$@"
}

# Runs a command of the ship client. It does not use --rm, with which Compose on podman loses the exit status.
client() {
    compose run --no-TTY --name "hawser-ship-command-$$" client "$@" && ended=0 || ended=$?
    "$engine" rm --force "hawser-ship-command-$$" >/dev/null 2>&1 || true
    return "$ended"
}

# A file marks the enrolment. The client's state would not prove it, because a failed enrolment creates one too.
is_enrolled() { [ -f "$home/data/client/enrolled" ]; }

start() {
    compose up --detach --remove-orphans kafka capture && { ! is_enrolled || compose up --detach "$@" client; }
}

# Succeeds after three good health checks in a row, from a client that has not been restarted.
is_healthy() {
    is_enrolled || return 0
    container=$(compose ps --all --quiet client) deadline=$(($(date +%s) + patience)) good=0 why=
    while [ "$good" -lt 3 ] && [ "$(date +%s)" -lt "$deadline" ]; do
        sleep 1
        if [ "$("$engine" inspect --format '{{.State.Running}} {{.RestartCount}}' "$container")" != 'true 0' ]; then
            "$engine" logs --tail 10 "$container" >&2
            return 1
        fi
        why=$("$engine" exec "$container" hawser-ship health 2>&1) && good=$((good + 1)) || good=0
    done
    [ "$good" -ge 3 ] || { echo "$why" >&2 && return 1; }
}

# try RELEASE: starts it and checks its health. It migrates the ship's state only after it has worked on a copy.
try() {
    choose "$1" && compose up --detach --remove-orphans kafka capture &&
        { ! is_enrolled || client trial --timeout "$patience" | grep 'works on a copy'; } &&
        start --force-recreate && is_healthy
}

# Keeps a copy of the bundle, so that going back needs neither the stick nor the engine's store.
keep() {
    kept=$home/releases/$(sha256sum <"$bundle/SHA256SUMS" | cut -c1-12)
    if [ ! -d "$kept" ]; then
        rm -rf "$home/releases/copying"
        mkdir -p "$home/releases/copying"
        (cd "$bundle" && cp $parts SHA256SUMS "$home/releases/copying")
        verify "$home/releases/copying"
        chmod u+x "$home/releases/copying/hawser-ship.sh"
        mv "$home/releases/copying" "$kept"
    fi
}

point() { ln -sfn "releases/$(basename "$2")" "$home/$1"; }

# forget RELEASE: removes it and its images, except an image that the current or the previous release also needs.
forget() {
    for name in $(image "$1" SHIP) $(image "$1" CDC); do
        grep -qs "=$name\$" "$home/current/images.env" "$home/previous/images.env" ||
            "$engine" image rm "$name" >/dev/null || true
    done
    rm -rf "$1"
}

tidy() {
    for each in "$home"/releases/*/; do
        [ ! -d "$each" ] || [ "$each" -ef "$home/current" ] || [ "$each" -ef "$home/previous" ] || forget "$each"
    done
}

switch() {
    choose_current
    running=$release
    compose stop client
    if try "$1"; then
        point previous "$running"
        point current "$1"
        tidy
        echo "Hawser runs on release $(basename "$1"). To go back: hawser-ship.sh rollback"
    else
        choose "$running"
        start --force-recreate
        tidy
        fail "Release $(basename "$1") is not healthy here, so release $(basename "$running") has been started again."
    fi
}

install() {
    [ ! -e "$home/current" ] || fail "Hawser is installed in $home already. Run: hawser-ship.sh upgrade"
    [ $# -gt 0 ] || [ -f "$home/settings.env" ] || fail "Fill in a copy of settings.env, and name it after install."
    for file in "$@"; do [ -f "$file" ] || fail "There is no file $file."; done
    mkdir -p "$home/tls" "$home/data/client" "$home/data/kafka" "$home/data/capture"
    [ $# -lt 1 ] || [ "$1" -ef "$home/settings.env" ] || cat "$1" >"$home/settings.env"
    [ $# -lt 2 ] || [ "$2" -ef "$home/tls/ca.pem" ] || cat "$2" >"$home/tls/ca.pem"
    chmod -R a+rX "$home/tls"
    chown 65532:65532 "$home"/data/*/
    keep
    choose "$kept"
    start
    point current "$kept"
    ln -sfn current/hawser-ship.sh "$home/hawser-ship.sh"
    is_enrolled && next=status || next='enroll CODE'
    echo "Hawser is installed. Next: $home/hawser-ship.sh $next"
}

uninstall() {
    case $* in '' | --purge) ;; *) fail "uninstall takes only --purge." ;; esac
    if [ -e "$home/current" ]; then
        choose_current
        compose down --remove-orphans
    fi
    rm -f "$home/current" "$home/previous" "$home/hawser-ship.sh"
    tidy
    if [ $# -eq 0 ]; then
        echo "Hawser is uninstalled. Its settings, its token and its backlog stay in $home."
    else
        for each in client kafka capture; do
            [ ! -d "$home/data/$each" ] || find "$home/data/$each/" -mindepth 1 -delete
        done
        rm -rf "$home/settings.env" "$home/tls"
        echo "Hawser is uninstalled, and its data are deleted."
    fi
}

verb=${1:-help}
[ $# -eq 0 ] || shift
case $verb in verify | grants | install | upgrade) verify "$bundle" ;; esac
case $verb in
verify) cat "$bundle/SIZES" && echo "The bundle is whole." ;;
grants) load "$bundle" && "$engine" run --rm --network none "$(image "$bundle" SHIP)" grants "$@" ;;
install | uninstall) "$verb" "$@" ;;
enroll | recover)
    choose_current
    compose stop client
    client "$verb" "$@" && touch "$home/data/client/enrolled" && status=0 || status=$?
    start
    exit "$status"
    ;;
status)
    choose_current
    [ $# -gt 0 ] || compose ps --all --format 'table {{.Service}}\t{{.Status}}'
    client status "$@"
    ;;
doctor) choose_current && client doctor "$@" ;;
logs) choose_current && compose logs --tail 100 "$@" ;;
restart) choose_current && compose stop && start ;;
upgrade)
    choose_current
    keep
    [ ! "$kept" -ef "$release" ] || { echo "Hawser runs on this release already." && exit; }
    switch "$kept"
    ;;
rollback)
    [ -e "$home/previous" ] || fail "There is no earlier release in $home."
    switch "$home/$(readlink "$home/previous")"
    ;;
*)
    sed -n '2,/^set/s/^# \{0,1\}//p' "$0"
    case $verb in help | -h | --help) ;; *) exit 2 ;; esac
    ;;
esac
