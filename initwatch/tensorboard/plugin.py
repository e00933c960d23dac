"""The routes behind the tab. Nothing in the log directory is read until the tab is opened."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from importlib.resources import files
from typing import Any

from tensorboard.backend.http_util import Respond
from tensorboard.plugins.base_plugin import FrontendMetadata, TBContext, TBPlugin
from werkzeug import Request, Response
from werkzeug.exceptions import BadRequest, HTTPException, NotFound

from initwatch.display import markup, page
from initwatch.display.plots import run_line
from initwatch.records import STATISTICS
from initwatch.tensorboard import run_views
from initwatch.tensorboard.format import PLUGIN, to_json
from initwatch.tensorboard.reader import LogDirectory
from initwatch.tensorboard.run import Run
from initwatch.tensorboard.sweep import sweep_html
from initwatch.wording import printable

SCRIPT = "text/javascript"
ONE_DAY = 24 * 60 * 60
# In --logdir_spec, "name:path". A URL's scheme and a Windows drive are not names.
NAMED_PATH = re.compile(r"(?![A-Za-z]:[\\/])([^:/][^:]*):(?!//)(.*)")


class InitWatchPlugin(TBPlugin):
    plugin_name = PLUGIN

    def __init__(self, context: TBContext) -> None:
        self._directories = _directories(context.logdir, context.flags.logdir_spec)
        self._runs: dict[str, Run] = {}
        self._colours: dict[str, int] = {}
        self._lock = threading.Lock()

    def is_active(self) -> bool:
        return False  # TensorBoard activates the tab by itself, on seeing a summary with the plugin's name

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(es_module_path="/index.js", tab_name="initwatch", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        def own(name: str) -> str:
            return (files("initwatch.tensorboard") / "static" / name).read_text(encoding="utf-8")

        body = own("body.html").format(runs=markup.table_frame_html("runs"), panel=markup.panel_html())
        texts = {
            "/index.js": (own("index.js"), SCRIPT),
            "/address.js": (own("address.js"), SCRIPT),
            "/panel.js": (page.panel_script(), SCRIPT),
            "/style.css": (page.asset("style.css") + own("tab.css"), "text/css"),
            "/body": (body, "text/plain"),
        }
        views = {
            "/runs": self._listing,
            "/overview": self._overview,
            "/timeline": self._timeline,
            "/step": self._step,
            "/heat": self._heat,
        }
        return {
            **{route: _text_app(*content) for route, content in texts.items()},
            **{route: self._json_app(view) for route, view in views.items()},
            "/plotly.js": Request.application(
                lambda request: Respond(request, page.plotly_gzip(), SCRIPT, expires=ONE_DAY, content_encoding="gzip")
            ),
        }

    def _json_app(self, view: Callable[[Request], Any]) -> Any:
        def respond(request: Request) -> Response:
            try:
                with self._lock:
                    return Respond(request, to_json(view(request)), "application/json")
            except HTTPException as error:
                return Respond(request, error.description, "text/plain", code=error.code)
            except OSError as error:
                return Respond(request, printable(f"The run could not be read: {error}"), "text/plain", code=500)

        return Request.application(respond)

    def _refresh(self) -> None:
        self._runs = {printable(name): run for source in self._directories for name, run in source.runs().items()}
        # In the order of their first start, so that neither a new run nor a restart changes a run's colour.
        for name in sorted(self._runs, key=lambda name: self._runs[name].first_started_at):
            self._colours.setdefault(name, len(self._colours))

    def _shown(self, request: Request) -> run_views.Shown:
        """The request's runs: the chosen one, and then those overlaid on it."""
        names = request.args.getlist("run")
        if not names:
            raise BadRequest("`run` must name a run.")
        if not self._runs.keys() >= set(names):
            self._refresh()
        for name in set(names) - self._runs.keys():
            raise NotFound(f"There is no run named {name!r}.")
        return {self._runs[name]: self._colours[name] for name in names}

    def _listing(self, request: Request) -> dict[str, Any]:
        self._refresh()
        runs = [
            {
                "name": name,
                "colour": run_line(self._colours[name])["color"],
                "started": run.started_at,
                "revision": run.revision,
            }
            for name, run in self._runs.items()
        ]
        return {
            "runs": runs,
            "table": sweep_html({run: self._colours[name] for name, run in self._runs.items()}, choosable=True),
        }

    def _overview(self, request: Request) -> dict[str, Any]:
        return run_views.overview(next(iter(self._shown(request))))

    def _timeline(self, request: Request) -> dict[str, Any]:
        window = request.args.getlist("window", type=float)
        return run_views.timeline_view(self._shown(request), (min(window), max(window)) if window else None)

    def _step(self, request: Request) -> dict[str, Any]:
        step = request.args.get("step", type=int)
        if step is None:
            raise BadRequest("`step` must be an integer.")
        return run_views.step_view(self._shown(request), step)

    def _heat(self, request: Request) -> dict[str, Any]:
        if request.args.get("statistic") not in STATISTICS:
            raise BadRequest(f"`statistic` must be one of {', '.join(STATISTICS)}.")
        return run_views.heat_view(next(iter(self._shown(request))), request.args["statistic"])


def _text_app(text: str, content_type: str) -> Any:
    return Request.application(lambda request: Respond(request, text, content_type))


def _directories(logdir: str, logdir_spec: str) -> list[LogDirectory]:
    if logdir:
        return [LogDirectory(logdir, names_root=True)]
    matches = {item: NAMED_PATH.fullmatch(item) for item in logdir_spec.split(",") if item}
    return [LogDirectory(match[2], match[1]) if match else LogDirectory(item, item) for item, match in matches.items()]
