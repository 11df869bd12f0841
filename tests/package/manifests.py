"""A small manifest that uses each kind of step, and a way to spoil one field of it."""

import yaml

COUNTDOWN = """
schema_version: v1.2
package: {tokenizer: {special_tokens: {eos_token_id: [7, 9]}}}
pipeline:
  workflow:
    manifest: {capabilities: [workflow_ssa, nested_control_flow]}
    inputs:
      ids:
        contract: {dtype: int64, rank: 2, shape: [batch, sequence], batch_layout: {kind: request_aligned, axis: 0}}
        role: {kind: runtime, version: '1.0', role: prompt_tokens}
        source: {kind: request}
      eos:
        contract: {dtype: int64, shape: [batch, num_eos]}
        role: {kind: runtime, version: 1.0, role: eos_token_ids}
      eos_count:
        contract: {dtype: int64, shape: [batch]}
        role: {kind: runtime, version: '1.0', role: eos_token_lengths}
      start:
        contract: {dtype: fp16, shape: [batch]}
        source: {kind: application, name: first}
        default: 5e-1
      bias:
        contract: {dtype: float16, shape: [batch]}
        source: {kind: application, name: offset}
        required: false
        present_as: has_bias
      live: {contract: {dtype: bool, shape: [batch]}, source: {kind: literal}, default: true}
      limit: {contract: {dtype: int32, shape: [1]}, source: {kind: literal}, default: [4]}
    outputs:
      total: {contract: {dtype: float16, shape: [Any]}, role: tensor, stage: pre_adapter}
    components:
      add:
        implementation: {kind: onnx, artifact: add.onnx}
        ports: {inputs: {a: {dtype: float16, rank: 1}}}
      copy: {implementation: {kind: binding}}
    state:
      sum: {contract: {dtype: float16, shape: [batch]}, scope: invocation, initializer: start, class: advisory}
    steps:
    - kind: loop
      continue_when: live
      max_iterations: limit
      carried: [{cell: sum, next: next}]
      steps:
      - kind: branch
        predicate: has_bias
        cases:
          true: {kind: invoke, component: add, inputs: {a: sum, b: bias}, outputs: {c: biased}}
        default:
          kind: sequence
          steps: [{kind: invoke, component: copy, inputs: {v: sum}, outputs: {v: same}}]
        outputs:
          next: {cases: {'true': biased}, default: same}
    - {kind: emit, value: sum, output: total, mode: replace}
"""


def write(folder, changes=None, text=COUNTDOWN):
    """Writes the manifest with `changes`, which maps slash-separated paths to values. `~` is the workflow."""
    if changes:
        document = yaml.safe_load(text.replace("true:", "'true':").replace("5e-1", "0.5"))
        for path, value in changes.items():
            *parents, last = (
                int(key) if key.isdigit() else key for key in path.replace("~", "pipeline/workflow").split("/")
            )
            target = document
            for key in parents:
                target = target[key]
            target[last] = value
        text = yaml.safe_dump(document, sort_keys=False)
    path = folder / "inference_metadata.yaml"
    path.write_text(text)
    return path
