"""The pytest plugin: options, fixtures, outcomes and the end of a session."""
