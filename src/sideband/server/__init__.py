"""HTTP: routes, keys, limits, heartbeats, metrics and the inspector."""
