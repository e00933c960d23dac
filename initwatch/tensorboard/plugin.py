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
from initwatch.display.text import active_alarms
from initwatch.records import STATISTICS
from initwatch.tensorboard import run_views
from initwatch.tensorboard.format import PLUGIN, to_json
from initwatch.tensorboard.reader import LogDirectory
from initwatch.tensorboard.run import Run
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
        self._lock = threading.Lock()

    def is_active(self) -> bool:
        return False  # TensorBoard activates the tab by itself, on seeing a summary with the plugin's name

    def frontend_metadata(self) -> FrontendMetadata:
        return FrontendMetadata(es_module_path="/index.js", tab_name="initwatch", disable_reload=True)

    def get_plugin_apps(self) -> dict[str, Any]:
        own = files("initwatch.tensorboard") / "static"
        texts = {
            "/index.js": ((own / "index.js").read_text(encoding="utf-8"), SCRIPT),
            "/panel.js": (page.asset("panel.js"), SCRIPT),
            "/style.css": (page.asset("style.css") + (own / "tab.css").read_text(encoding="utf-8"), "text/css"),
            "/body": ((own / "body.html").read_text(encoding="utf-8").format(panel=markup.panel_html()), "text/plain"),
        }
        views = {"/runs": self._listing, "/overview": self._overview, "/step": self._step, "/heat": self._heat}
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

    def _run(self, name: str) -> Run:
        if name not in self._runs:
            self._refresh()
        if name not in self._runs:
            raise NotFound(f"There is no run named {name!r}.")
        return self._runs[name]

    def _listing(self, request: Request) -> list[dict[str, Any]]:
        self._refresh()
        listing = []
        for name, run in self._runs.items():
            status = markup.status(run.findings, bool(run.layer_names) and run.is_complete)
            rules = ", ".join(dict.fromkeys(printable(alarm.rule) for alarm in active_alarms(run.findings)))
            listing.append(
                {
                    "name": name,
                    "status": status,
                    "sign": markup.SIGNS[status],
                    "summary": rules
                    or ("incomplete" if not run.is_complete else "no alarm" if run.layer_names else "no data"),
                    "started": run.started_at,
                    "revision": run.revision,
                }
            )
        return listing

    def _overview(self, request: Request) -> dict[str, Any]:
        return run_views.overview(self._run(request.args["run"]))

    def _step(self, request: Request) -> dict[str, Any]:
        step = request.args.get("step", type=int)
        if step is None:
            raise BadRequest("`step` must be an integer.")
        others = [self._run(name) for name in request.args.getlist("overlay")]
        return run_views.step_view(self._run(request.args["run"]), step, others)

    def _heat(self, request: Request) -> dict[str, Any]:
        if request.args.get("figure") not in STATISTICS:
            raise BadRequest(f"`figure` must be one of {', '.join(STATISTICS)}.")
        return run_views.heat_view(self._run(request.args["run"]), request.args["figure"])


def _text_app(text: str, content_type: str) -> Any:
    return Request.application(lambda request: Respond(request, text, content_type))


def _directories(logdir: str, logdir_spec: str) -> list[LogDirectory]:
    if logdir:
        return [LogDirectory(logdir)]
    matches = {item: NAMED_PATH.fullmatch(item) for item in logdir_spec.split(",") if item}
    return [LogDirectory(match[2], match[1]) if match else LogDirectory(item, item) for item, match in matches.items()]
