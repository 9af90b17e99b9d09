"""HTML reports. Each is one file, with no script and nothing to fetch."""
