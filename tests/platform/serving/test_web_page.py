"""The web page in a browser."""

import json
import os
import shutil

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.support.ui import Select

import insonify
from local_service import STORED_MODELS, TOKEN, run_local_service
from processes import wait_until

CHROMIUM_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@pytest.fixture(scope="module")
def download_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(download_directory):
    chromium = shutil.which("chromium")
    driver = shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in CHROMIUM_FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    preferences = {"download.default_directory": str(download_directory)}
    options.add_experimental_option("prefs", preferences)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


@pytest.fixture(scope="module")
def url():
    paths = [STORED_MODELS / name for name in ("grid-wiener", "spectrum-missing")]
    with run_local_service(paths) as service:
        yield service.url


class Page:
    def __init__(self, browser):
        self.browser = browser

    def wait_for_element(self, element_id):
        element = self.browser.find_element("id", element_id)
        wait_until(element.is_displayed)
        return element

    def enter_text(self, **texts):
        for element_id, text in texts.items():
            self.wait_for_element(element_id).clear()
            self.wait_for_element(element_id).send_keys(text)

    def choose_file(self, path):
        self.browser.find_element("id", "file").send_keys(str(path))

    def get_value(self, element_id):
        return self.browser.find_element("id", element_id).get_property("value")


@pytest.fixture
def page(browser, url):
    browser.get(url)
    page = Page(browser)
    page.wait_for_element("token").send_keys(f"{TOKEN}\n")
    page.enter_text(n="4")
    return page


def test_options_are_applied_shown_saved_and_cleared(page, url, tmp_path, download_directory):
    model = insonify.load(STORED_MODELS / "grid-wiener")
    y = model.ood_detector.get_example(0).numpy()
    page.wait_for_element("example").click()
    assert "example-1.npz: 4 samples from grid-wiener" in page.wait_for_element("summary").text
    wait_until(lambda: page.wait_for_element("figure").get_property("naturalWidth") > 1000)

    scan = tmp_path / "<b>scan.csv"
    np.savetxt(scan, 4 * y.repeat(2, 0), delimiter=";")
    page.enter_text(scale="0,25", pixel="2,5", pixel_width="4", reference="1,000", seed="4")
    page.choose_file(scan)
    assert "ambiguous" in page.wait_for_element("error").text
    assert not page.browser.find_element("id", "result").is_displayed()
    page.enter_text(reference="7,5")
    page.wait_for_element("sample").click()
    summary = page.wait_for_element("summary").text
    assert summary.startswith("<b>scan.csv")
    assert "scale 0.25, pixel height 2.5, pixel width 4, reference 7.5." in summary
    assert "2.5 mm high" in page.wait_for_element("note").text
    page.wait_for_element("download-file").click()
    (saved_path,) = wait_until(lambda: list(download_directory.glob("*scan-posterior.npz")))
    expected = model.sample(scan, 4, 4, scale=0.25, pixel=(2.5, 4), reference=7.5)
    assert np.array_equal(np.load(saved_path)["samples"], expected.samples)
    assert json.loads(np.load(saved_path)["options"].item()) == expected.options

    np.save(tmp_path / "noise.npy", np.random.default_rng(0).normal(size=(16, 16)))
    page.enter_text(pixel="2,5")
    page.wait_for_element("allow_atypical").click()
    page.choose_file(tmp_path / "noise.npy")
    assert page.wait_for_element("summary").text.endswith(
        "Options: pixel 2.5, atypical input allowed."
    )
    assert "far outside" in page.wait_for_element("warning").text
    resources = page.browser.execute_script("return performance.getEntriesByType('resource')")
    assert all(resource["name"].startswith(url) for resource in resources)


def test_changing_the_model_clears_the_options(page, tmp_path):
    page.enter_text(scale="1e-3", pixel="2", reference="12")
    Select(page.wait_for_element("model")).select_by_value("spectrum-missing")
    assert [page.get_value(name) for name in ("scale", "pixel", "reference")] == [""] * 3

    model = insonify.load(STORED_MODELS / "spectrum-missing")
    table = np.column_stack(
        [model.description.cloud.frequencies, model.ood_detector.get_example(0)]
    )
    np.savetxt(tmp_path / "tank.csv", table, delimiter=",", header="f (Hz),IL (dB)", comments="")
    page.enter_text(path_length="0,5")
    page.choose_file(tmp_path / "tank.csv")
    assert page.wait_for_element("summary").text.endswith("Options: path length 0.5.")
    assert "dB over 0.5 m" in page.wait_for_element("note").text
    assert "Void fraction" in page.wait_for_element("derived-outputs").text
    page.choose_file(shutil.copy(tmp_path / "tank.csv", tmp_path / "other.csv"))
    message = page.wait_for_element("error").text
    assert "give the length" in message
    assert "“Path length”" in message
    assert "--" not in message
