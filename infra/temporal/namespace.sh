#!/bin/sh
# Creates the namespace and the search attributes as `hawser shore init` would, for a cluster where only an administrator
# may do that. It takes the options of the `temporal` command, such as --address.
set -eu
namespace=${HAWSER_TEMPORAL_NAMESPACE:-hawser}
temporal operator namespace create --namespace "$namespace" --retention 30d "$@"
# Temporal's caches take some seconds to learn of the new namespace.
for _ in $(seq 60); do
    temporal operator search-attribute create --namespace "$namespace" "$@" \
        --name HawserNode --type Keyword --name HawserRule --type Keyword --name HawserState --type Keyword && exit
    sleep 1
done
exit 1
