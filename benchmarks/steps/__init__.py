"""Whole training steps and inference, against PyTorch."""
