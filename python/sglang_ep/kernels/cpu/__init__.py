"""CPU kernels, compiled with Numba for the host that they run on."""
