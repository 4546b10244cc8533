"""The k-nearest-neighbour search of RAPiD: on a CPU, in plain torch, and in Triton."""
