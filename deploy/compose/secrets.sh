#!/bin/sh
# Writes a settings file for each service to the directory $1, unless the files already exist.
set -eu
cd "$1"
[ -e migrate.env ] && exit

generate_secret() { od -An -N32 -tx1 /dev/urandom | tr -d ' \n'; }
print_settings() { printf 'TOCSIN_SECRET_KEY=%s\nTOCSIN_DATABASE_PASSWORD=%s\n' "$key" "$1"; }

key=$(generate_secret)
generate_secret > postgres
print_settings "$(cat postgres)" > migrate.env.tmp
for service in ingestion policy scheduler renderer sender inbox ledger admin; do
    password=$(generate_secret)
    print_settings "$password" > "$service.env"
    echo "TOCSIN_ROLE_PASSWORDS__$service=$password" >> migrate.env.tmp
done
# migrate.env marks completion. Create it last, so that an interrupted run is repeated.
sync
mv migrate.env.tmp migrate.env
sync
