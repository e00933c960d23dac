import os

import pytest
from outputs import serving


@pytest.fixture(scope="module")
def browser():
    if not serving.CHROMIUM:
        stop = pytest.fail if os.environ.get("INITWATCH_REQUIRE_BROWSER") == "1" else pytest.skip
        stop("there is no chromium on PATH")
    with serving.chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails its test on any console error, and on any request that leaves the machine."""
    problems = []
    local = ("http://127.0.0.1:", "file:", "data:", "blob:")

    def note_error(message):
        # TensorBoard's own page asks for its fonts without the --path_prefix.
        if message.type == "error" and "/font-roboto/" not in message.location["url"]:
            problems.append(message.text)

    with browser.new_context(viewport={"width": 1300, "height": 900}) as context:
        page = context.new_page()
        page.on("console", note_error)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.startswith(local) or problems.append(request.url))
        yield page
    assert problems == []
