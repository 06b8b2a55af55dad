"""From a file to arrays: `read` gives cells, `cells` parses them, `schema` fixes their meaning."""
