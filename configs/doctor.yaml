# The sizes of `accel doctor` on each kind of machine. Shapes are written as in kernels.yaml, with the engine's page size.
# Compiling takes most of the time, so each attention shape holds prompt and decode tokens, and makes every launch.
gpu:
  kernels:
    - paged_attention:model=qwen2.5-0.5b/llama-3.1-8b,batch=8,context=700,ragged=true,prompts=1,prompt=200,cached=150,page_size=16
    - rope_append:model=llama-3.1-8b,batch=8,prompts=1,prompt=40,page_size=16
    - add_rms_norm:model=llama-3.1-8b,rows=256
    - gated_activation:model=llama-3.1-8b,rows=32
    - sample:model=qwen3-0.6b,rows=8,temperature=0.6,top_k=20,top_p=0.95
    - process_logits:model=qwen3-0.6b,rows=8,constraint=true
    - token_logprobs:model=smollm2-135m,rows=200
    - grouped_matmul:model=qwen3-30b-a3b,experts=16,rows=32
    - add_low_rank:model=qwen2.5-0.5b,rows=64
    - linear_attention:model=qwen3.5-0.8b,batch=4,prompts=1,prompt=100
    - causal_conv:model=qwen3.5-0.8b,batch=4,prompts=1,prompt=100
    - latent_attention:model=deepseek-v2-lite,batch=4,context=200,page_size=16
  quantized: # enough tiles to fill the device, since a race needs contention
    - matmul_int4:model=llama-3.1-8b,rows=256,dtype=float16
    - matmul_nbits:model=llama-3.1-8b,rows=256,bits=8,block_size=128
  repeats: 1000
  model: &model # two layers of Qwen3-0.6B's sizes. At this length the default pool fills an 80 GB card
    model_type: llama
    dtype: bfloat16
    vocab_size: 16384
    hidden_size: 1024
    intermediate_size: 3072
    num_hidden_layers: 2
    num_attention_heads: 16
    num_key_value_heads: 8
    head_dim: 128
    max_position_embeddings: 40960
    rope_theta: 10000.0
    rms_norm_eps: 1.0e-6
  options: {}
  prompt_lengths: [1, 2, 15, 16, 17, 40, 63, 64, 65, 130, 300, 700]
  max_tokens: 56 # more steps than one device call makes

cpu:
  kernels:
    - paged_attention:model=qwen2.5-0.5b/llama-3.1-8b,batch=4,context=200,ragged=true,prompts=1,prompt=70,cached=50,page_size=64
    - rope_append:model=llama-3.1-8b,batch=8,prompts=1,prompt=40,page_size=64
    - add_rms_norm:model=llama-3.1-8b,rows=32
    - gated_activation:model=llama-3.1-8b,rows=32
    - sample:model=qwen3-0.6b,rows=4,temperature=0.6,top_k=20,top_p=0.95
    - process_logits:vocabulary=8000,rows=4,constraint=true
    - token_logprobs:hidden=576,vocabulary=8000,rows=32
    - grouped_matmul:hidden=256,expert_ffn=128,experts=8,chosen=2,rows=32
    - add_low_rank:hidden=256,rows=32
    - linear_attention:state_heads=2,state_dim=64,batch=4,prompts=1,prompt=40
    - causal_conv:state_heads=2,state_dim=64,batch=4,prompts=1,prompt=40
    - latent_attention:model=deepseek-v2-lite,batch=2,context=100,page_size=64
  quantized:
    - matmul_int4:model=smollm2-135m,rows=32
    - matmul_nbits:model=smollm2-135m,rows=256,bits=4,block_size=32
    - matmul_nbits:model=smollm2-135m,rows=256,bits=8,block_size=64
  repeats: 20
  model:
    <<: *model
    vocab_size: 4096
    hidden_size: 256
    intermediate_size: 768
    num_attention_heads: 4
    num_key_value_heads: 2
    max_position_embeddings: 1024
  options: {}
  prompt_lengths: [1, 2, 17, 64, 65, 300]
  max_tokens: 56

emulated:
  kernels:
    - paged_attention:heads=2,kv_heads=1,head_dim=64/128,batch=2,context=40,ragged=true,prompts=1,prompt=66,page_size=16
    - rope_append:heads=2,kv_heads=1,head_dim=128,batch=4,context=40,page_size=16
    - add_rms_norm:hidden=1024,rows=4
    - gated_activation:ffn=3072,rows=4
    - sample:vocabulary=512,rows=2,temperature=0.6,top_k=20,top_p=0.95
    - process_logits:vocabulary=512,rows=2,context=40,constraint=true
    - token_logprobs:hidden=128,vocabulary=512,rows=8
    - grouped_matmul:hidden=64,expert_ffn=32,experts=4,chosen=2,rows=4
    - add_low_rank:hidden=64,rows=4
    - linear_attention:state_heads=1,state_dim=16,batch=2
    - causal_conv:state_heads=1,state_dim=16,batch=2
    - latent_attention:heads=2,head_dim=64,latent=32,batch=2,context=20,page_size=16
  quantized:
    - matmul_int4:hidden=256,ffn=128,rows=256,dtype=float16
    - matmul_nbits:hidden=256,ffn=128,rows=256,bits=8,block_size=128
  repeats: 2
  model:
    <<: *model
    vocab_size: 512
    hidden_size: 128
    intermediate_size: 256
    num_attention_heads: 2
    num_key_value_heads: 1
    max_position_embeddings: 64
  options: {max_num_seqs: 2, max_num_batched_tokens: 8}
  prompt_lengths: [2, 18]
  max_tokens: 4
