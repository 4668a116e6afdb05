"""The records that describe a call. Each operator has one for its arguments and one for their shapes."""
