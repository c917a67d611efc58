"""Drives the operator console in headless Chromium."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.integration.harness.programs import chromium

LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 740}
_TIMEOUT_MS = 90_000


@contextmanager
def open_browser():
    """Yields a browser that can reach only the loopback address."""
    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium(), args=[only_loopback, "--no-proxy-server"])


class Console:
    """One user's browser tab. `faults` collects each script error, blocked resource and call to another address."""

    def __init__(self, browser, url, **options):
        self.home, self.faults = url.partition("console/")[0], []
        self.page = page = browser.new_page(
            **{"ignore_https_errors": True, "viewport": LAPTOP, "locale": "en"} | options
        )
        page.set_default_timeout(_TIMEOUT_MS)
        page.on("pageerror", lambda error: self.faults.append(error.stack))
        page.on(
            "console",
            lambda line: line.type == "error" and "Failed to load" not in line.text and self.faults.append(line.text),
        )
        page.on("request", lambda request: request.url.startswith(self.home) or self.faults.append(request.url))
        self.main, self.dialog = page.locator("main"), page.locator("dialog")
        page.goto(url)
        expect(page.locator("h1")).to_be_visible()

    def open(self, address):
        """Opens a page of the console afresh, and waits until it has loaded."""
        self.page.goto("about:blank")
        self.page.goto(f"{self.home}console/#{address}")
        expect(self.main).to_have_attribute("aria-busy", "false")

    def sees(self, *texts):
        """Waits until the page shows each of the texts."""
        for text in texts:
            expect(self.main).to_contain_text(text)

    def row(self, text):
        return self.main.get_by_role("row").filter(has_text=text)

    def follow(self, name, within=None):
        """Clicks the first link with that name."""
        (within or self.page).get_by_role("link", name=name, exact=True).first.click()

    def press_and_confirm(self, name, within=None, reason=None):
        """Presses a button, and confirms the dialog that it opens, with the reason if one is given."""
        (within or self.main).get_by_role("button", name=name, exact=True).click()
        if reason:
            self.dialog.get_by_role("textbox").fill(reason)
        self.dialog.get_by_role("button", name=name).click()

    def sees_status(self, text):
        """Waits until the page's status message contains the text."""
        expect(self.page.get_by_role("status")).to_contain_text(text)

    def tab_to(self, name):
        """Presses Tab until the element with that text has the focus, and then presses Enter."""
        for _ in range(200):
            self.page.keyboard.press("Tab")
            if self.page.evaluate("document.activeElement.textContent") == name:
                return self.page.keyboard.press("Enter")
        raise AssertionError(f"The keyboard does not reach {name}.")
