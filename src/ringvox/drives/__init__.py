"""A user's recording as a drive: its scans, their times and poses, and the sensor's mount."""
