"""`sequence_expand`, `sequence_pad` and `sequence_unpad`."""
