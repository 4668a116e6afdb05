"""Reads a model's Hugging Face folder: its config, weights and tokenizer."""
