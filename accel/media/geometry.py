"""Sizes and patches of images, for the model families' processors and for a manifest's preprocessing."""

from __future__ import annotations

import math

import numpy as np

from accel.errors import RequestError

Sides = tuple[int, int]  # width and height, in Pillow's order

MAX_ASPECT = 200


def check_aspect(sides: Sides) -> None:
    if max(sides) > MAX_ASPECT * min(sides):
        raise RequestError(f"the image is {sides[0]} x {sides[1]}, over {MAX_ASPECT} to 1")


def sides_within_area(sides: Sides, unit: int, min_pixels: int, max_pixels: int) -> Sides:
    """The nearest multiples of `unit` whose product is within the bounds."""
    area = math.prod(sides)
    counts = [round(side / unit) for side in sides]
    if math.prod(counts) * unit**2 > max_pixels:
        counts = [math.floor(side / math.sqrt(area / max_pixels) / unit) for side in sides]
    elif math.prod(counts) * unit**2 < min_pixels:
        counts = [math.ceil(side * math.sqrt(min_pixels / area) / unit) for side in sides]
    across, down = counts
    return max(across, 1) * unit, max(down, 1) * unit


def check_multiple(sides: Sides, unit: int) -> None:
    if sides[0] % unit or sides[1] % unit:
        raise RequestError(f"the image is {sides[0]} x {sides[1]} when it is cut up, which is no multiple of {unit}")


def cut_patches(pixels: np.ndarray, size: int, group: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cuts (height, width, 3) into (patch, y, x, 3), and gives each patch's row and column.

    The patches of each square of `group` x `group` come together.
    """
    down, across = pixels.shape[0] // size, pixels.shape[1] // size
    squares = np.arange(down * across).reshape(down // group, group, across // group, group)
    rows, columns = np.divmod(squares.swapaxes(1, 2).ravel(), across)
    return pixels.reshape(down, size, across, size, 3)[rows, :, columns], rows, columns
