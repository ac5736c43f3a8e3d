"""The vision encoder: one ViT for many architectures, and backbones that run through transformers or timm."""
