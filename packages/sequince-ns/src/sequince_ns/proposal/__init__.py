"""The distributions that `sample` draws from: mixtures, in warped coordinates."""
