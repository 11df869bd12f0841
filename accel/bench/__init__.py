"""The timing harness and the reports behind `accel bench`."""
