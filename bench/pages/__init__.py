"""HTML reports and SVG plots. Each is one file, with no script and nothing to fetch."""
