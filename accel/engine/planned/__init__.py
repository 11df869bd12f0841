"""The host planner: the driver for work whose steps are all known beforehand, such as scoring and sequences."""
