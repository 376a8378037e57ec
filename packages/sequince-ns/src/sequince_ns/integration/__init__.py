"""How `sample` measures the mass that it has found, by importance sampling."""
