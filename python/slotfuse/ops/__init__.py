"""The public ops. Each checks its arguments, chooses a backend, and runs it."""
