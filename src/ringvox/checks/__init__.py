"""`ringvox check`: read every file of a dataset, and list what is wrong."""
