"""Times gradplan against its peers. docs/performance.md has the method."""
