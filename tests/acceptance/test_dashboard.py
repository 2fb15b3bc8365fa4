import http.client
import json
import os
import re
import threading
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import pytest
import support
from playwright.sync_api import expect, sync_playwright
from support import count_finished_trials, start_botpot, wait_until

from botpot.analysis.dashboard import Dashboard
from botpot.db.address import get_password_file, read_endpoint


@contextmanager
def serve_dashboard(directory):
    dashboard = Dashboard(directory)
    threading.Thread(target=dashboard.server.serve_forever).start()
    try:
        yield dashboard
    finally:
        dashboard.server.shutdown()
        dashboard.server.server_close()


def send_request(dashboard, path, method="GET", **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", dashboard.port)) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read(), response.getheader("Set-Cookie")


def get_session_cookie(dashboard):
    return send_request(dashboard, f"/?{urlsplit(dashboard.url).query}")[2].partition(";")[0]


@pytest.mark.usefixtures("database_backend")
def test_dashboard_requires_the_token_and_rejects_writes(tmp_path):
    directory = support.run_experiment(tmp_path).directory
    with serve_dashboard(directory) as dashboard:
        assert dashboard.server.server_address[0] == "127.0.0.1"
        cookie = get_session_cookie(dashboard)
        for path in ("/", "/dashboard", "/api/studies", "/?token=", "/api/studies?token=wrong"):
            assert send_request(dashboard, path)[0] == 403
            assert send_request(dashboard, path, Cookie=cookie[:-1])[0] == 403
        body = send_request(dashboard, "/api/studies", Cookie=cookie)[1]
        [study] = json.loads(body)["study_summaries"]
        path = f"/api/studies/{study['study_id']}"
        for method, write_path in (
            ("DELETE", path),
            ("POST", f"{path}/rename"),
            ("PUT", f"{path}/note"),
        ):
            assert send_request(dashboard, write_path, method, Cookie=cookie)[0] == 405
        assert len(json.loads(send_request(dashboard, path, Cookie=cookie)[1])["trials"]) == 20
    database = directory.get_database(directory.read_manifest())
    with (
        closing(database.connect_read_only()) as connection,
        pytest.raises(Exception, match=r"read-?only"),
    ):
        connection.cursor().execute("DELETE FROM trial_values")


def test_dashboard_with_the_read_only_role_exposes_only_its_experiment(
    postgresql, tmp_path, monkeypatch
):
    [other_study] = support.load_optuna_studies(
        support.prepare_experiment(tmp_path / "other").path
    ).values()
    directory = support.prepare_experiment(tmp_path / "served")
    password = get_password_file(postgresql.directory, "botpot_reader").read_text()
    port = read_endpoint(postgresql.directory).port
    monkeypatch.setenv(
        "BOTPOT_DB_URL", f"postgresql://botpot_reader:{password}@127.0.0.1:{port}/botpot"
    )
    with serve_dashboard(directory) as dashboard:
        cookie = get_session_cookie(dashboard)
        body = send_request(dashboard, "/api/studies", Cookie=cookie)[1]
        assert len(json.loads(body)["study_summaries"]) == 1
        other_study_path = f"/api/studies/{other_study._study_id}"
        assert send_request(dashboard, other_study_path, Cookie=cookie)[0] == 404


def test_browser_shows_the_trials_of_a_running_experiment(
    postgresql, require_program, tmp_path, set_fit_delay
):
    experiment_file = support.write_experiment(
        tmp_path, space="DELAYED_SPACE", evaluations=5000, prefix='name = "<b>live"'
    )
    set_fit_delay(0.1)
    browser_arguments = [
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    chromium = require_program("chromium")
    output_directory = tmp_path / "out"
    with start_botpot("run", experiment_file, "--out", output_directory, "--workers", 1):
        wait_until(lambda: count_finished_trials(output_directory) > 15)
        with (
            start_botpot("dashboard", output_directory) as dashboard_process,
            sync_playwright() as playwright,
        ):
            assert re.search(r"ssh -L (\d+):127.0.0.1:\1 ", dashboard_process.stdout.readline())
            url = dashboard_process.stdout.readline().split()[-1]
            page = playwright.chromium.launch(
                executable_path=chromium, args=browser_arguments
            ).new_page()
            page.set_default_timeout(60_000)
            assert page.goto(url.partition("?")[0]).status == 403
            page.goto(url)
            page.get_by_text(re.compile("<b>live-.*/diabetes/tpot-base/seed-0")).click()
            expect(page.get_by_text("Best Trial")).to_be_visible(timeout=60_000)
            _save_screenshot(page, "history")
            page.goto(f"{page.url}/trials")
            expect(page.get_by_text(re.compile(r"DelayedRidge\(")).first).to_be_visible(
                timeout=60_000
            )
            _save_screenshot(page, "trials")
            heading = page.get_by_text(re.compile(r"^\d+ Trials$"))
            expect(heading).not_to_have_text(heading.inner_text(), timeout=60_000)


def _save_screenshot(page, name):
    if screenshot_directory := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(3000)
        page.screenshot(path=f"{screenshot_directory}/{name}.png")
