"""Callbacks for training frameworks: thin fronts on the watcher."""
