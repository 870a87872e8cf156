"""How our Numba functions are compiled, and where the compiled code is kept."""
