"""RAPiD-Seg (Li, Shum and Breckon, ECCV 2024). Start reading at `network.py`."""
