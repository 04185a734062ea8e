"""Support for other frameworks. Each folder imports its framework only when it is used."""
