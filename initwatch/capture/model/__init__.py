"""The model's modules, where the hooks go, and the set-ups that cannot be measured."""
