"""Any sensor's scans, brought into the conventions of the one that a model was trained on."""
