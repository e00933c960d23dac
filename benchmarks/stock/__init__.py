"""Stock transformers architectures at tiny sizes, sound and broken on purpose, and real pretrained checkpoints."""
