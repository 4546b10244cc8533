"""Generated street scenes, which each dataset writes in its own format as the sample."""
