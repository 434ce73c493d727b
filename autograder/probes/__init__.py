"""Instruments that record what PyTorch code does. They import torch and nothing of ours."""
