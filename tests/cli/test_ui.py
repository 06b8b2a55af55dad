"""Both UIs in headless Chromium. With HPO_SCREENSHOTS=FOLDER, the pages are saved there."""

import json
import os
import signal
import socket
from pathlib import Path
from urllib.parse import urlparse

import requests
from playwright.sync_api import expect, sync_playwright

from tests.helpers import PATIENCE, open_page, until


def listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlparse(url).port)) == 0


def keep(page, name):
    if folder := os.environ.get("HPO_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


def test_both_uis_show_the_trials_and_their_curves(finished):
    best = finished.summary["best"]
    with socket.create_server(("127.0.0.1", 0)) as taken, sync_playwright() as playwright:
        port = taken.getsockname()[1]
        process = finished.start("ui", "--json", "--mlflow-port", port, "--dashboard-port", port)
        try:
            urls = json.loads(process.stdout.readline())
            assert len({port, *(urlparse(url).port for url in urls.values())}) == 3
            assert requests.get(urls["optuna"], headers={"Host": "other.example"}, timeout=PATIENCE).status_code == 403
            page = open_page(playwright)
            page.route(lambda url: urlparse(url).hostname != "127.0.0.1", lambda route: route.abort())
            expect.set_options(timeout=PATIENCE * 1000)

            page.goto(urls["mlflow"])
            expect(page.get_by_text("22 matching runs")).to_be_visible()  # 18 trials, 3 studies and the sweep
            keep(page, "mlflow-runs")
            page.goto(urls["mlflow"].replace("?", f"/{best['run_id']}/model-metrics?"))
            expect(page.get_by_text(f"{best['model']}/{best['number']}").first).to_be_visible()
            expect(page.get_by_text("fold0/valid_loss").first).to_be_visible()
            expect(page.locator("path.js-line").first).to_be_attached()
            keep(page, "mlflow-curves")

            page.goto(urls["optuna"])
            page.get_by_text(f"s/{best['model']}").click()
            expect(page.get_by_text("Intermediate values")).to_be_visible()
            expect(page.locator("#graph-intermediate-values path.js-line").first).to_be_attached()
            expect(page.get_by_text(f"Best Trial (number={best['number']})")).to_be_visible()
            keep(page, "optuna")
        finally:
            process.send_signal(signal.SIGINT)
            code = process.wait(PATIENCE)
    assert code == 130
    until(lambda: not any(map(listening, urls.values())))
