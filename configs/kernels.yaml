# Shapes for `accel bench kernels`. A sweep lists other sweeps and specs, written as for --shape:
# KERNEL:FIELD=VALUE,... where A/B stands for each of the values and `model` fills in the sizes below.
models:
  smollm2-135m: {hidden: 576, ffn: 1536, heads: 9, kv_heads: 3, head_dim: 64, vocabulary: 49152}
  qwen2.5-0.5b: {hidden: 896, ffn: 4864, heads: 14, kv_heads: 2, head_dim: 64, vocabulary: 151936}
  qwen3-0.6b: {hidden: 1024, ffn: 3072, heads: 16, kv_heads: 8, head_dim: 128, vocabulary: 151936}
  phi-3-mini: {hidden: 3072, ffn: 8192, heads: 32, kv_heads: 32, head_dim: 96, vocabulary: 32064}
  llama-2-7b: {hidden: 4096, ffn: 11008, heads: 32, kv_heads: 32, head_dim: 128, vocabulary: 32000}
  llama-3.1-8b: {hidden: 4096, ffn: 14336, heads: 32, kv_heads: 8, head_dim: 128, vocabulary: 128256}
  gemma-2-9b: {hidden: 3584, ffn: 14336, heads: 16, kv_heads: 8, head_dim: 256, vocabulary: 256000}
  qwen3-30b-a3b: {hidden: 2048, expert_ffn: 768, experts: 128, chosen: 8}
  qwen3.5-0.8b: {state_heads: 16, state_dim: 128}
  deepseek-v2-lite: {heads: 16, head_dim: 64, latent: 512}

sweeps:
  gpu: [targets, decode, prefill, mixed, around, layers] # the default on a GPU

  targets: # decode at 85% of bandwidth, prefill at 550 TFLOP/s, one short sequence in 10 us
    - paged_attention:model=llama-3.1-8b,batch=32,context=2048
    - paged_attention:model=llama-3.1-8b,prompts=1/4,prompt=4096
    - paged_attention:model=llama-3.1-8b,batch=1,context=1024
  decode:
    - paged_attention:model=llama-3.1-8b,batch=1/8/32,context=128/2048/32768
    - paged_attention:model=llama-3.1-8b,batch=256,context=128/2048
    - paged_attention:model=qwen2.5-0.5b/qwen3-0.6b,batch=1/256,context=1024
    - paged_attention:model=llama-2-7b/phi-3-mini/gemma-2-9b,batch=32,context=2048
    - paged_attention:model=llama-3.1-8b,batch=32,context=8192,kv_dtype=float8_e4m3fn/int8
    - paged_attention:model=llama-3.1-8b,batch=32,context=8192,window=1024
    - paged_attention:model=llama-3.1-8b,batch=32,context=2048,page_size=1/64
    - paged_attention:model=llama-3.1-8b,batch=32,context=2048,deterministic=true
  prefill:
    - paged_attention:model=llama-3.1-8b,prompts=1,prompt=1024/16384/32768
    - paged_attention:model=llama-3.1-8b,prompts=32,prompt=128/512
    - paged_attention:model=qwen2.5-0.5b/qwen3-0.6b/llama-2-7b/phi-3-mini/gemma-2-9b,prompts=1,prompt=4096
    - paged_attention:model=llama-3.1-8b,prompts=1,prompt=2048,cached=8192
  mixed:
    - paged_attention:model=qwen3-0.6b/llama-3.1-8b,batch=128,context=2048,ragged=true
    - paged_attention:model=qwen2.5-0.5b/qwen3-0.6b/llama-3.1-8b,batch=128,context=2048,ragged=true,prompts=2,prompt=960
    - paged_attention:model=llama-3.1-8b,batch=16,context=32768,ragged=true,prompts=1,prompt=512,cached=4096
  around:
    - rope_append:model=llama-3.1-8b,batch=1/256
    - rope_append:model=llama-3.1-8b,prompts=1,prompt=4096
    - add_rms_norm:model=llama-3.1-8b,rows=1/256/4096
    - gated_activation:model=llama-3.1-8b,rows=1/256/4096
    - sample:model=qwen3-0.6b,rows=1/256,top_k=1
    - sample:model=qwen3-0.6b,rows=1/256,temperature=0.6
    - sample:model=qwen3-0.6b,rows=1/256,temperature=0.6,top_k=20,top_p=0.95
    - sample:model=qwen3-0.6b,rows=1/256,top_p=0.9,spread=5/1
    - process_logits:model=qwen3-0.6b,rows=1/256,constraint=false/true
    - matmul_int4:model=llama-3.1-8b,rows=1/32/2048,direction=up/down
    - matmul_nbits:model=llama-3.1-8b,rows=1/32/2048
    - matmul_nbits:model=llama-3.1-8b,rows=1,bits=8
    - matmul_int4:model=qwen2.5-0.5b,rows=1,direction=up/down
    - token_logprobs:model=qwen3-0.6b/llama-3.1-8b,rows=2048
  layers:
    - grouped_matmul:model=qwen3-30b-a3b,rows=1/128/4096,bits=0/4
    - add_low_rank:model=llama-3.1-8b,rows=32/2048
    - linear_attention:model=qwen3.5-0.8b,batch=1/128
    - linear_attention:model=qwen3.5-0.8b,prompts=1/8,prompt=512
    - causal_conv:model=qwen3.5-0.8b,batch=128,prompts=0/2,prompt=960
    - latent_attention:model=deepseek-v2-lite,batch=1/32,context=2048

  cpu: # the default on a CPU
    - paged_attention:model=qwen2.5-0.5b,batch=1/32,context=1024
    - paged_attention:model=qwen3-0.6b,batch=16,context=1024,ragged=true
    - paged_attention:model=qwen2.5-0.5b,prompts=1,prompt=1024
    - paged_attention:model=qwen2.5-0.5b,batch=16,context=512,ragged=true,prompts=1,prompt=240
    - rope_append:model=qwen2.5-0.5b,batch=32
    - add_rms_norm:model=qwen2.5-0.5b,rows=256
    - gated_activation:model=qwen2.5-0.5b,rows=256
    - sample:model=qwen2.5-0.5b,rows=32,top_k=1
    - sample:model=qwen2.5-0.5b,rows=32,temperature=0.6
    - sample:model=qwen2.5-0.5b,rows=32,temperature=0.6,top_k=20,top_p=0.95
    - sample:model=qwen2.5-0.5b,rows=32,top_p=0.9,spread=1
    - matmul_nbits:model=qwen2.5-0.5b,rows=1/32/256
    - token_logprobs:model=smollm2-135m,rows=256
    - cpu-layers
  cpu-layers:
    - grouped_matmul:model=qwen3-30b-a3b,experts=16,rows=32
    - add_low_rank:model=qwen2.5-0.5b,rows=256
    - linear_attention:model=qwen3.5-0.8b,batch=16,prompts=0/1,prompt=240
    - causal_conv:model=qwen3.5-0.8b,batch=16,prompts=1,prompt=240
    - latent_attention:model=deepseek-v2-lite,batch=16,context=1024

  quick:
    - paged_attention:model=qwen2.5-0.5b,batch=1/8/32,context=256/1024
    - matmul_nbits:model=qwen2.5-0.5b,rows=32

  static: # the default of --static
    - paged_attention:model=qwen2.5-0.5b/llama-3.1-8b,batch=1,context=1024
    - paged_attention:model=llama-3.1-8b,batch=256,context=2048,kv_dtype=same/float8_e4m3fn
    - paged_attention:model=qwen2.5-0.5b/llama-3.1-8b/gemma-2-9b,prompts=1,prompt=4096
    - rope_append:model=llama-3.1-8b,batch=32
    - add_rms_norm:model=llama-3.1-8b,rows=32
    - gated_activation:model=llama-3.1-8b,rows=32
    - sample:model=qwen3-0.6b,rows=32
    - process_logits:model=qwen3-0.6b,rows=32
    - matmul_int4:model=llama-3.1-8b,rows=1/2048
    - matmul_nbits:model=llama-3.1-8b,rows=1/2048
    - token_logprobs:model=llama-3.1-8b,rows=2048
    - grouped_matmul:model=qwen3-30b-a3b,rows=32/2048,bits=0/4
    - add_low_rank:model=llama-3.1-8b,rows=32
    - linear_attention:model=qwen3.5-0.8b,batch=32,prompts=1,prompt=2016
    - causal_conv:model=qwen3.5-0.8b,batch=32,prompts=0/1,prompt=2016
    - latent_attention:model=deepseek-v2-lite,batch=32,context=2048

  tune: [tune-decode, tune-prefill, tune-around, tune-layers] # the default of --tune; what matters most comes first
  tune-decode:
    - paged_attention:model=llama-3.1-8b,batch=32,context=2048
    - paged_attention:model=qwen3-0.6b/qwen2.5-0.5b,batch=256,context=1024,ragged=true
    - paged_attention:model=llama-3.1-8b/qwen2.5-0.5b,batch=1,context=1024
  tune-prefill: # with decoding rows, since a step of this size has its own settings for them
    - paged_attention:model=llama-3.1-8b/qwen2.5-0.5b,prompts=1,prompt=4064,batch=32,context=2048,ragged=true
  tune-around:
    - matmul_int4:model=llama-3.1-8b,rows=1/32/2048
    - token_logprobs:model=qwen3-0.6b,rows=2048
    - rope_append:model=llama-3.1-8b/qwen2.5-0.5b,batch=256
    - sample:model=qwen3-0.6b,rows=128,temperature=0.6,top_k=20
    - add_rms_norm:model=qwen3-0.6b/llama-3.1-8b,rows=256
  tune-layers:
    - grouped_matmul:model=qwen3-30b-a3b,rows=128/2048
    - linear_attention:model=qwen3.5-0.8b,batch=128,prompts=1,prompt=1920
    - causal_conv:model=qwen3.5-0.8b,batch=128
    - latent_attention:model=deepseek-v2-lite,batch=32,context=2048
    - add_low_rank:model=llama-3.1-8b,rows=256
