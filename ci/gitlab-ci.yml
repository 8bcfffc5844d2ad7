# An example for .gitlab-ci.yml. It expects redteam's source in tools/redteam, as a submodule or a copy.
# Set REDTEAM_PUBLIC_KEY, the signer's PEM public key, as a protected CI/CD variable.
redteam-gate:
  stage: test
  image: python:3.12
  variables:
    GIT_SUBMODULE_STRATEGY: normal
    REDTEAM_SOURCE: tools/redteam
    REDTEAM_VENV: /tmp/redteam
    REDTEAM_CERTIFICATE: audit/certificate.json
    REDTEAM_CHECKPOINT: checkpoint/public
    REDTEAM_REQUIRE: standard # or the file of the profile that must have run
    REDTEAM_MIN_EDITION: "" # such as 1, to refuse earlier editions of the built-in profiles
  before_script:
    - bash "$REDTEAM_SOURCE/ci/install.sh" "$REDTEAM_VENV"
  script:
    - bash "$REDTEAM_SOURCE/ci/gate.sh" "$REDTEAM_VENV" html junit
  artifacts:
    when: always
    access: developer
    paths:
      - redteam-reports/
    reports:
      junit: redteam-reports/report.xml
