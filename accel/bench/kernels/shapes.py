"""Turns `--shape` into shapes: a named sweep of configs/kernels.yaml, or KERNEL:FIELD=VALUE/VALUE,..."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

import msgspec
import yaml

from accel.bench.kernels import around, layers, paged
from accel.bench.kernels.problem import Shape
from accel.errors import RequestError

_KINDS: tuple[type[Shape], ...] = (
    paged.Attention,
    paged.LatentAttention,
    paged.Append,
    around.Norm,
    around.Activation,
    around.QuantisedProduct,
    around.RepackedProduct,
    around.Processing,
    around.Sampling,
    around.Scoring,
    layers.ExpertProduct,
    layers.LowRankUpdate,
    layers.DeltaRule,
    layers.Convolution,
)
KERNELS = {kind.kernel: kind for kind in _KINDS}


@functools.cache
def config() -> dict[str, Any]:
    return yaml.safe_load(resources.files("accel.configs").joinpath("kernels.yaml").read_text())


def expand(specs: Sequence[str], dtype: str, page_size: int = paged.GPU_PAGE_SIZE) -> dict[str, Shape]:
    """Each shape under the spec that names it alone. `dtype` and `page_size` are for those that set none."""
    return dict(itertools.chain.from_iterable(_expand(spec, dtype, page_size) for spec in specs))


def _expand(spec: str, dtype: str, page_size: int) -> Iterator[tuple[str, Shape]]:
    sweeps = config()["sweeps"]
    if spec in sweeps:
        yield from expand(sweeps[spec], dtype, page_size).items()
        return
    kernel, _, text = spec.partition(":")
    if kernel not in KERNELS:
        raise RequestError(
            f"--shape {spec}: {kernel!r} is neither a sweep ({', '.join(sweeps)}) nor a kernel ({', '.join(KERNELS)})"
        )
    defaults: dict[str, Any] = {"dtype": dtype}
    if issubclass(KERNELS[kernel], paged.Paged):
        defaults["page_size"] = page_size
    choices = {}
    for field in filter(None, text.split(",")):
        name, equals, values = field.strip().partition("=")
        if not equals or name in choices:
            raise RequestError(f"--shape {spec}: expected FIELD=VALUE with each field once, got {field!r}")
        choices[name] = values.split("/")
    for chosen in itertools.product(*choices.values()):
        fields = dict(zip(choices, chosen, strict=True))
        label = f"{kernel}:" + ",".join(map("=".join, fields.items()))
        yield label, _shape(label, KERNELS[kernel], defaults | fields)


def _shape(label: str, kind: type[Shape], fields: dict[str, Any]) -> Shape:
    models, known = config()["models"], kind.__struct_fields__
    if (model := fields.pop("model", None)) is not None:
        if model not in models:
            raise RequestError(f"--shape {label}: model must be one of {', '.join(models)}")
        fields = {name: size for name, size in models[model].items() if name in known} | fields
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"--shape {label}: {error}. The fields are model, {', '.join(known)}") from None
