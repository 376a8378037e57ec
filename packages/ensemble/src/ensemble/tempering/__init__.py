"""Parallel tempering: `temper`, its rounds and ladder, and finding and jumping between modes."""
