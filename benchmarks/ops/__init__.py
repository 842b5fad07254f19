"""Times every op against eager and compiled PyTorch, library peers and the hardware's floor."""
