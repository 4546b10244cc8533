"""PVP (Xue, Liu, Du and Zhou, WACV 2025), reconstructed. `network.py` puts the parts together."""
