"""Networks from sparse voxels to features."""
