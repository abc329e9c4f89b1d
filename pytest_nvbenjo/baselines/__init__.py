"""What a save records, and the directory that holds it."""
