# Requests for `accel bench generate` and benchmarks/compare.py. A length is a number, or [low, high] to draw from.
# `shared` tokens come before each prompt and are the same for all. EOS is ignored. `cpu` overrides apply on a CPU.
single:
  requests: 1
  prompt: 128
  output: 256
  cpu: {output: 64}
uniform:
  requests: 32
  prompt: 128
  output: 64
ragged: &ragged # nano-vllm's benchmark: the same seed, order of draws and temperature
  requests: 256
  prompt: [100, 1024]
  output: [100, 1024]
  temperature: 0.6
  cpu: {requests: 64, prompt: [25, 256], output: [25, 256], temperature: 0}
ragged-penalty: # as Qwen2.5-Instruct's default settings have
  <<: *ragged
  repetition_penalty: 1.1
ragged-schema: # so many items that no output ends early
  <<: *ragged
  schema: {type: array, items: {type: integer}, minItems: 512}
shared-prefix:
  requests: 64
  shared: 512
  prompt: 16
  output: 32
long-prefix: # questions about one document
  requests: 256
  shared: 4096
  prompt: 16
  output: 128
  cpu: {requests: 32, shared: 2048, output: 64}
labelling: # given as text, so that tokenizing is timed
  requests: 4096
  shared: 64
  prompt: 300
  output: 5
  as_text: true
  cpu: {requests: 32}
long-context:
  requests: 8
  prompt: 16000
  output: 256
  cpu: {requests: 2, prompt: 3000, output: 64}
