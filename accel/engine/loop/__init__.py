"""The device loop: the driver for work in which the next step depends on a sample."""
