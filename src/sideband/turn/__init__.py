"""One reply from start to end: replay, holding and judging calls, continuing, stop strings."""
