"""How `sample` finds and measures a posterior of many parameters, when it has the gradient."""
