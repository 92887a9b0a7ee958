"""What is run: models, generated programs and recordings."""
