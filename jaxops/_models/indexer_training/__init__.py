"""Trains an indexer for a frozen model, evaluates it and stores it."""
