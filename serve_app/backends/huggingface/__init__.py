"""Models in the Hugging Face format, from a folder or from the Hub."""
