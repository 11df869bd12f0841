"""Which exporter to use for a family that accel does not convert. Each list is from that exporter's own registry."""

from __future__ import annotations

_EXPORTERS = {
    "optimum-onnx: optimum-cli export onnx --task text-generation-with-past --model MODEL OUT": (
        "arcee bloom codegen cohere deepseek_v3 falcon gemma glm gpt_bigcode gpt_neo gpt_neox gptj helium mpt nemotron "
        "olmo opt phi stablelm"
    ),
    "onnxruntime-genai: python -m onnxruntime_genai.models.builder -m MODEL -o OUT -p fp32 -e cpu": (
        "chatglm ernie4_5 gemma4 granitemoehybrid hunyuan_v1_dense internlm2 lfm2_moe phi3small phimoe"
    ),
    "mobius-onnx: mobius build --model MODEL OUT": (
        "apertus bamba biogpt cohere2 dbrx deepseek_v2 ernie4_5_moe exaone exaone4 falcon_h1 glm4 glm4_moe granitemoe "
        "granitemoeshared jetmoe mamba2 mixtral nemotron_h olmo3 olmoe persimmon qwen2_moe seed_oss starcoder2 xglm"
    ),
}


def advice(family: str) -> str:
    for command, families in _EXPORTERS.items():
        if family in families.split():
            return f"Export it to ONNX with {command}"
    return "Export it to ONNX with torch.onnx.export(dynamo=True), with the key-value cache as inputs and outputs"
