"""What a model is called with, independent of any runtime."""
