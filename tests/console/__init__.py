"""A package, so that the browser can live for these tests and no longer."""
