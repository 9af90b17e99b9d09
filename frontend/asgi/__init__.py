"""HTTP below the routes: connections, keys, bodies and responses."""
