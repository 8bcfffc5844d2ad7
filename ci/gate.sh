#!/usr/bin/env bash
# Usage: gate.sh VENV [html] [junit] [sarif]
# Verify a release and write its reports, exiting as `redteam verify` does. docs/ci.md has the details.
set -euo pipefail

redteam="${1:?Give the folder that install.sh made.}/bin/redteam"
shift
for name in REDTEAM_CERTIFICATE REDTEAM_CHECKPOINT REDTEAM_PUBLIC_KEY; do
  if [[ -z ${!name:-} ]]; then
    echo "Error: $name is empty. The gate needs a certificate, a checkpoint and a public key." >&2
    exit 2
  fi
done
reports=${REDTEAM_REPORTS:-redteam-reports}
[[ $reports == /* ]] || reports=./$reports
mkdir -p "$reports"
rm -f "$reports"/{summary.md,report.md,report.html,report.xml,report.sarif}

key=$REDTEAM_PUBLIC_KEY
if [[ $key == *-----BEGIN* ]]; then
  key=$(mktemp)
  trap 'rm -f "$key"' EXIT
  printf '%s\n' "$REDTEAM_PUBLIC_KEY" >"$key"
fi
options=("--key=$key" "--checkpoint=$REDTEAM_CHECKPOINT" "--require=${REDTEAM_REQUIRE:-standard}")
[[ -z ${REDTEAM_POLICY:-} ]] || options+=("--policy=$REDTEAM_POLICY")
[[ -z ${REDTEAM_MIN_EDITION:-} ]] || options+=("--min-edition=$REDTEAM_MIN_EDITION")

status=0
"$redteam" verify "${options[@]}" -- "$REDTEAM_CERTIFICATE" 2>&1 | tee "$reports/verification.txt" || status=$?
# verify accepts an unpartitioned model's folder with a warning. A pipeline would go on to publish it.
if ((status == 0)) && grep -qF "must not ship" "$reports/verification.txt"; then
  status=3
fi

# A refused release gets its reports too: they are how a reviewer learns why.
for format in markdown "$@"; do
  case $format in
    markdown) suffix=md ;;
    junit) suffix=xml ;;
    *) suffix=$format ;;
  esac
  if ! "$redteam" report "--format=$format" "--out=$reports/report.$suffix" -- "$REDTEAM_CERTIFICATE"; then
    ((status)) || status=2
    break
  fi
done

{
  if ((status)); then echo "# Release gate: REFUSED"; else echo "# Release gate: passed"; fi
  echo
  sed 's/^/    /' "$reports/verification.txt" # indented, so that no file's name is read as Markdown
  echo
  if [[ -f $reports/report.md ]]; then
    ((status == 0)) || printf 'Below is what the certificate claims. The gate did not accept it.\n\n'
    cat "$reports/report.md"
  fi
} >"$reports/summary.md"
[[ -z ${REDTEAM_SUMMARY:-} ]] || cat "$reports/summary.md" >>"$REDTEAM_SUMMARY"
exit "$status"
