def doctor() -> None:
    """Check a deployment."""
