"""The entry point. TensorBoard does not start if importing this fails, so all else is imported in `load`."""

from __future__ import annotations

from tensorboard.plugins.base_plugin import TBContext, TBLoader, TBPlugin


class Loader(TBLoader):
    def load(self, context: TBContext) -> TBPlugin:
        from initwatch.tensorboard.plugin import InitWatchPlugin

        return InitWatchPlugin(context)
