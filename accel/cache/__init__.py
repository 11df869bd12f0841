"""The cache on disk: what it holds, its size bound, and clearing it. See docs/cache.md."""

from accel.cache.entries import KINDS, PACKAGE_RECORD, Entry, cache_folder, list_entries, package_lock
from accel.cache.eviction import clear, size_bound, trim
from accel.cache.programs import remove_damaged_programs

__all__ = [
    "KINDS",
    "PACKAGE_RECORD",
    "Entry",
    "cache_folder",
    "clear",
    "list_entries",
    "package_lock",
    "remove_damaged_programs",
    "size_bound",
    "trim",
]
