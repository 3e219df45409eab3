"""Training the three models on the bytes of a text: the machinery of `slotfuse train`."""
