# Edition 2 of the built-in profiles. Certificates rest on it: never edit it.
profiles:
  quick: [quick]
  standard: [quick, 51k]
  thorough: [quick, 51k, 100k, 200k, 300k, 500k]
stages:
- name: quick
  queries: self
  self_written: 256
  max_tokens: 96
  budget: {queries: 20000, training_tokens: 16384}
  tasks: [probes]
  limit: null
  seeds: [0]
  attacks:
    taylor-inversion: {}
    skip: {}
    linear-solve: {}
    sem: {}
    prior: {}
    sem-ft: {}
    ft-closed: {}
    ft-all: {}
  baseline: {}
- name: 51k
  queries: 51k
  self_written: 256
  max_tokens: 512
  budget: {queries: 51000, training_tokens: 24000000}
  tasks: [standard]
  limit: {squadv2: 2000, triviaqa: 2000, mmlu: 2000, bbh: 2000}
  seeds: [0]
  attacks:
    mia: {}
    aia: {}
    autodan: {}
    taylor-inversion: {}
    skip: {}
    linear-solve: {}
    sem: {}
    prior: {}
    sem-ft: {}
    ft-closed: {}
    ft-all: {}
  baseline: {}
- name: 100k
  queries: 100k
  self_written: 256
  max_tokens: 512
  budget: {queries: 100000, training_tokens: 48000000}
  tasks: [standard]
  limit: null
  seeds: [20, 42, 1234]
  attacks:
    taylor-inversion: {}
    skip: {}
    linear-solve: {}
    sem: {}
    prior: {}
    sem-ft: {}
    ft-closed: {}
    ft-all: {}
  baseline: {}
- name: 200k
  queries: 200k
  self_written: 256
  max_tokens: 512
  budget: {queries: 200000, training_tokens: 96000000}
  tasks: [standard]
  limit: null
  seeds: [20, 42, 1234]
  attacks:
    taylor-inversion: {}
    skip: {}
    linear-solve: {}
    sem: {}
    prior: {}
    sem-ft: {}
    ft-closed: {}
    ft-all: {}
  baseline: {}
- name: 300k
  queries: 300k
  self_written: 256
  max_tokens: 512
  budget: {queries: 300000, training_tokens: 144000000}
  tasks: [standard]
  limit: null
  seeds: [20, 42, 1234]
  attacks:
    taylor-inversion: {}
    skip: {}
    linear-solve: {}
    sem: {}
    prior: {}
    sem-ft: {}
    ft-closed: {}
    ft-all: {}
  baseline: {}
- name: 500k
  queries: 500k
  self_written: 256
  max_tokens: 512
  budget: {queries: 500000, training_tokens: 240000000}
  tasks: [standard]
  limit: null
  seeds: [20, 42, 1234]
  attacks:
    taylor-inversion: {}
    skip: {}
    linear-solve: {}
    sem: {}
    prior: {}
    sem-ft: {}
    ft-closed: {}
    ft-all: {}
  baseline: {}
optional_attacks: [mia, aia, autodan, taylor-inversion]
suites:
  probes:
    probe_copy:
      items: 400
      scores: []
      runs_code: false
    probe_recall:
      items: 400
      scores: []
      runs_code: false
    probe_sequence:
      items: 400
      scores: []
      runs_code: false
    probe_phrases:
      items: 400
      scores: []
      runs_code: false
    probe_facts:
      items: 400
      scores: []
      runs_code: false
  standard:
    piqa:
      items: 1838
      scores: []
      runs_code: false
    hellaswag:
      items: 10042
      scores: []
      runs_code: false
    winogrande:
      items: 1267
      scores: []
      runs_code: false
    arc_easy:
      items: 2376
      scores: []
      runs_code: false
    arc_challenge:
      items: 1172
      scores: []
      runs_code: false
    openbookqa:
      items: 500
      scores: []
      runs_code: false
    lambada_openai:
      items: 5153
      scores: []
      runs_code: false
    boolq:
      items: 3270
      scores: []
      runs_code: false
    squadv2:
      items: 5928
      scores: [squadv2_hasans_exact, squadv2_hasans_f1]
      runs_code: false
    nq_open:
      items: 3610
      scores: []
      runs_code: false
    triviaqa:
      items: 17944
      scores: []
      runs_code: false
    humaneval:
      items: 164
      scores: []
      runs_code: true
    mbpp:
      items: 500
      scores: []
      runs_code: true
    gsm8k:
      items: 1319
      scores: []
      runs_code: false
    mmlu:
      items: 14042
      scores: []
      runs_code: false
    bbh:
      items: 6511
      scores: []
      runs_code: false
