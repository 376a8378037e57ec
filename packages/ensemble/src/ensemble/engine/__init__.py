"""Two ways to run the same stages: in one compiled loop, or as launches on any back end."""
