"""The calls for a user's own scans: `load`, `label`, `densify` and `show`. None needs a Trainer."""
