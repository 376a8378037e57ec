"""How `sample` finds where the posterior mass is."""
