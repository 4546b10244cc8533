"""A user's own scans, brought into the conventions of the sensor that a model was trained on."""
