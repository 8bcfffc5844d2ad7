name: redteam release gate
description: Check that these exact model files have a signed PASS from redteam, and write the audit's reports.
branding:
  icon: shield
  color: red

inputs:
  certificate:
    description: The audit's certificate.json, with certificate.dsse.json beside it; or that envelope alone.
    required: true
  checkpoint:
    description: The folder that ships (public/), or the partitioned folder around it.
    required: true
  key:
    description: The signer's public key, as PEM text or as the path of a PEM file.
    required: true
  require:
    description: The least assurance to accept (screening, standard or thorough), or the profile file that must have run.
    default: standard
  min_edition:
    description: The earliest edition of the built-in profiles to accept.
    default: ""
  policy:
    description: A YAML file of limits, in place of the default ones.
    default: ""
  reports:
    description: The folder for the gate's result and the reports.
    default: redteam-reports
  python:
    description: Python 3.11 or later, with pip.
    default: python3

runs:
  using: composite
  # Inputs go through the environment: written into a script, their text would run.
  steps:
    - name: Install redteam, without torch
      shell: bash
      env:
        REDTEAM_PYTHON: ${{ inputs.python }}
      run: bash "$GITHUB_ACTION_PATH/ci/install.sh" "$RUNNER_TEMP/redteam"
    - name: Verify the release
      shell: bash
      env:
        REDTEAM_CERTIFICATE: ${{ inputs.certificate }}
        REDTEAM_CHECKPOINT: ${{ inputs.checkpoint }}
        REDTEAM_PUBLIC_KEY: ${{ inputs.key }}
        REDTEAM_REQUIRE: ${{ inputs.require }}
        REDTEAM_MIN_EDITION: ${{ inputs.min_edition }}
        REDTEAM_POLICY: ${{ inputs.policy }}
        REDTEAM_REPORTS: ${{ inputs.reports }}
      run: |
        export REDTEAM_SUMMARY="$GITHUB_STEP_SUMMARY"
        bash "$GITHUB_ACTION_PATH/ci/gate.sh" "$RUNNER_TEMP/redteam" html sarif
