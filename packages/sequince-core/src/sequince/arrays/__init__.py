"""Array libraries, PyTrees and argument checks: what every other layer stands on."""
