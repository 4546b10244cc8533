"""Holds `neighbours` until it moves to `backends.triton_backend`."""  # SHIM
