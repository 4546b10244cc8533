"""Readers and writers of file formats: scans, labels, voxels, poses, images and manifests."""
