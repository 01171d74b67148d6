def launch() -> None:
    """Start an agent."""
