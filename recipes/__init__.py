"""Sample training runs."""
