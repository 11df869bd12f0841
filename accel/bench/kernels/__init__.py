"""The microbenchmarks behind `accel bench kernels`."""
