"""What an operation is, and a user's own."""
