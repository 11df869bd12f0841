"""Where a model keeps its LoRA adapters: a few slots in stacks of factors, which are weights like any other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from accel.errors import RequestError, UnsupportedError
from accel.package.adapters import Adapter, Factors

# Projections that one checkpoint or export has side by side, and another apart.
PACKED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Site(NamedTuple):
    """One projection's place in a pair of stacks, which `add_low_rank` reads."""

    down: str
    up: str
    layer: int
    part: int
    depth: int
    start: int  # its first column
    width: int


@dataclass(frozen=True)
class AdapterSlots:
    count: int
    rank: int
    sites: Mapping[str, Site]  # by module
    has_encoder: bool = False  # whose layers an adapter numbers and names as it does the decoder's

    @property
    def stacks(self) -> list[str]:
        return sorted({name for site in self.sites.values() for name in (site.down, site.up)})

    def check(self, adapter: Adapter) -> None:
        """Refuses an adapter unless all of it has a place."""
        if adapter.rank > self.rank:
            raise RequestError(f"{adapter.path} has rank {adapter.rank}, and max_lora_rank is {self.rank}")
        if self.has_encoder and adapter.encoder_module:
            raise UnsupportedError(
                f"{adapter.path} adapts '{adapter.encoder_module}', and only a decoder takes adapters"
            )
        list(self._placed(adapter))

    def filled(self, adapter: Adapter, stacks: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """What one slot of each stack holds for `adapter`: (layers, ...), with zeros where it has no factors."""
        arrays = {name: np.zeros((len(x := stacks[name]), *x.shape[2:]), x.dtype) for name in self.stacks}
        for site, (down, up) in self._placed(adapter):
            arrays[site.down][site.layer, site.part * self.rank :][: len(down)] = down
            arrays[site.up][site.layer, : len(up), site.start : site.start + site.width] = up
        return arrays

    def _placed(self, adapter: Adapter) -> Iterator[tuple[Site, Factors]]:
        taken = set[Site]()
        for module, (down, up) in adapter.modules.items():
            scope, _, name = module.rpartition(".")
            sites = self._find(module) or [
                site for part in PACKED.get(name, ()) for site in self._find(f"{scope}.{part}")
            ]
            if not sites or not taken.isdisjoint(sites):
                examples = ", ".join(list(self.sites)[:8])
                raise UnsupportedError(
                    f"{adapter.path} adapts '{module}', and the model's projections are {examples}, ..."
                )
            taken.update(sites)
            given, wanted = (down.shape[1], up.shape[1]), (sites[0].depth, sum(site.width for site in sites))
            if given != wanted:
                raise RequestError(f"{adapter.path} is for another model: its '{module}' is {given}, and not {wanted}")
            for site, part in zip(sites, np.split(up, np.cumsum([x.width for x in sites])[:-1], 1), strict=True):
                yield site, Factors(down, part)

    def _find(self, module: str) -> list[Site]:
        """An export may drop a qualifier from the scope around a projection, as from `self_attn` to `attn`."""
        layer, *scopes, name = module.split(".")
        short = ".".join([layer, *(scope.rpartition("_")[2] for scope in scopes), name])
        return [self.sites[key] for key in (module, short) if key in self.sites][:1]
