"""The operators, one module per family. Importing a module registers its operators."""

from accel.tracer.ops import (  # noqa: F401
    activation,
    attention,
    casting,
    control,
    convolution,
    elementwise,
    experts,
    group_query,
    indexing,
    layout,
    linear,
    multi_head,
    normalization,
    quantized,
    recurrent,
    reduction,
    resize,
    rotary,
    sequence,
)
