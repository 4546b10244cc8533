"""PVP (Xue, Liu, Du and Zhou, WACV 2025), reconstructed. Start reading at `network.py`."""
